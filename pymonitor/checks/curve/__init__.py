"""One detector a file. Those of curves are run here, and those of batches by the inspector."""

import numpy as np

from pymonitor.checks.curve import (
    already_clipped,
    anomaly_mode,
    data_stall,
    dead_run,
    divergence,
    dying_gradient,
    epoch_boundary,
    first_layers,
    hook_leak,
    let_through,
    loss_spike,
    loss_tracks_length,
    lost_updates,
    memory_growth,
    nonfinite,
    recurring_spike,
    repeated_data,
    replica_drift,
    rewind,
    slowdown,
    throttled,
)
from pymonitor.checks.curve.excursions import Series, find_excursions
from pymonitor.diagnosis.curve import Curve
from pymonitor.diagnosis.finding import in_order
from pymonitor.records import Finding

_INDEPENDENT = (
    already_clipped,
    anomaly_mode,
    data_stall,
    hook_leak,
    lost_updates,
    memory_growth,
    recurring_spike,
    repeated_data,
    replica_drift,
    slowdown,
    throttled,
)


def analyse(curve: Curve) -> list[Finding]:
    if not len(curve):
        return []
    with np.errstate(all="ignore"):
        findings = [finding for module in _INDEPENDENT for finding in module.detect(curve)]
        of_the_loss = rewind.account_for(curve, _analyse_loss(rewind.without_fault_skips(curve)))
        return in_order([*findings, *let_through.disclose(curve, of_the_loss)])


def _analyse_loss(curve: Curve) -> list[Finding]:
    """What one detector explains, the next does not see."""
    series = Series.of(curve)
    at_edges, explained = epoch_boundary.detect(series)
    by_length, series = loss_tracks_length.detect(series.without(explained))
    excursions = find_excursions(series)
    if by_length:
        # For each token, a batch of very few is noisy.
        excursions = [e for e in excursions if e.height > 2 * e.level or e.end - e.start > 3]
    dead = dead_run.detect(curve, series, excursions)
    rises, spikes = divergence.detect(series, excursions, ends_dead=bool(dead))
    return [
        *(*at_edges, *by_length),
        *([dying_gradient.add_to(f, curve) for f in dead] or dying_gradient.detect(curve, series)),
        *(first_layers.add_to(f, curve) for f in (*rises, *loss_spike.detect(series, spikes))),
        *nonfinite.detect(curve, dead),
    ]

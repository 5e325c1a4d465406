"""A huge batch has come back. Corrupt data and a rare, sound sample give the very same steps."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pymonitor.checks.curve.excursions import Series
from pymonitor.diagnosis.curve import Curve
from pymonitor.diagnosis.finding import counted, found
from pymonitor.records import Finding

_UNNAMED = "Under track or pymonitor run, samples with extreme values are named."
# In multiples of the untrained model's loss, which a batch that is merely hard stays near.
_HUGE = 30
_LISTED_STEPS, _LISTED_SAMPLES = 100, 10


def detect(curve: Curve) -> Iterator[Finding]:
    series = Series.of(curve)
    if not (curve.is_guarded and len(series)):
        return
    curve, losses = series.curve, series.values
    is_spike = curve.where("reason", "grad_spike") | curve.where("reason", "loss_spike")
    scale = max(abs(series.first_level), abs(series.middle_level), series.least_rise)
    # Damaged weights and a bad shard go on to the next step, and one batch does not.
    is_back = np.append(losses[1:], 0) < losses / _HUGE
    is_sudden = np.append(np.inf, losses[:-1]) < losses / _HUGE
    # A loss that can be negative, as a policy's, is huge beside its first by chance.
    is_huge = (losses > _HUGE * scale) & (losses.min() >= 0)
    rows = np.flatnonzero(is_spike & is_huge & is_sudden & is_back)
    if len(rows) < 2:
        return
    steps = curve["step"][rows[:_LISTED_STEPS]].astype(int)
    whole = int(curve.where("action", "apply")[rows].sum())
    yield found(
        "loss_spike",
        "warning",
        steps[0],
        f"Single batches with a huge loss, up to {losses[rows].max():.4g}, keep coming: "
        f"{len(rows):,} so far, first at steps {steps[0]} and {steps[1]}. The guard cannot tell a "
        "corrupt value from a rare, sound one, and has limited "
        f"{counted(len(rows) - whole, 'such step')} and let {whole:,} through. If they are "
        'corrupt, Policy(max_norm="auto") holds them all down. If they are sound, '
        f'Policy(on_spike="log") lets the model learn from them. {_UNNAMED}',
        origin="recurring",
        count=len(rows),
        steps=steps,
    )


def with_samples(finding: Finding, bad_samples: Finding) -> Finding:
    """An index that is not a number may be the user's text, which only that finding may quote."""
    indices = bad_samples.evidence.get("indices")
    listed = indices[:_LISTED_SAMPLES] if isinstance(indices, list | tuple) else ()
    numbers = ", ".join(str(index) for index in listed if isinstance(index, int))
    named = (
        f"The bad_samples finding names the samples{f' (indices {numbers})' if numbers else ''}."
    )
    return replace(finding, message=finding.message.replace(_UNNAMED, named))

"""Makes and words findings."""

from typing import Any

import numpy as np

from pymonitor.formats.steps import spell_nonfinite

# Released pickles look for Finding here.
from pymonitor.records import Finding, Findings, Severity

FROM_LOOP = (
    *("stale_gradients", "not_in_optimizer", "no_gradient", "eval_mode", "wrong_loss_input"),
    *("loss_broadcast", "lr_schedule"),
)
CODES = (
    *("already_clipped", "anomaly_mode", "bad_samples", "data_stall", "dead_run", "divergence"),
    *("epoch_boundary", "flaky_loader", "hook_leak", "loss_spike", "loss_tracks_length"),
    *("memory_growth", "nonfinite", "slowdown", "throttled", "unnormalized_input"),
    *("uncertain_reading", "rewind", *FROM_LOOP, "lost_updates", "repeated_data", "replica_drift"),
)
FROM_BATCHES = ("unnormalized_input", "bad_samples", "flaky_loader", "repeated_data")
# These cannot be worked out again from a run's steps.
ONLY_LIVE = (*FROM_BATCHES, *FROM_LOOP, "rewind")


def found(code: str, severity: Severity, step: float, message: str, **evidence: Any) -> Finding:
    plain = {
        name: value.tolist() if isinstance(value, np.generic | np.ndarray) else value
        for name, value in evidence.items()
    }
    return Finding(code, severity, int(step), message, spell_nonfinite(plain))


def in_order(findings: list[Finding]) -> list[Finding]:
    return Findings(sorted(findings, key=lambda finding: (finding.step, finding.code)))


def counted(count: float, noun: str, plural: str | None = None) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,.0f} {plural or noun + 's'}"

import numpy as np
import pytest
import torch
from torch import nn

from tests.checks.curve.curves import (
    STEPS,
    findings_for,
    healthy,
)
from tests.support import Run, only


def test_memory_growth_is_told_from_warm_up():
    assert findings_for(healthy(), memory=1e9 + 1e6 * np.minimum(STEPS, 300)) == []
    finding = only(findings_for(healthy(), memory=1e9 + 1e6 * STEPS), "memory_growth")
    assert finding.evidence["bytes_per_step"] == pytest.approx(1e6)


def test_retained_graphs():
    run, kept = Run(model=nn.Linear(16, 1)), []
    for _ in range(6):
        # Large enough to come straight from the system, and not from memory freed earlier.
        kept.append(run.model(torch.ones(600_000, 16)))
        run.settle(32).optimizer.flush()
    assert only(run.optimizer.findings(), "memory_growth").evidence["bytes"] > 100e6


def test_devices_memory_is_named_and_a_little_growth_is_not():
    assert findings_for(healthy(), device_memory=1e9 + 1e4 * STEPS) == []
    finding = only(findings_for(healthy(), device_memory=1e9 + 1e6 * STEPS), "memory_growth")
    assert finding.evidence["where"] == "device"

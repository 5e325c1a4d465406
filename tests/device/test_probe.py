"""The checks behind `trace_nonfinite`."""

import math

import pytest
import torch

from pymonitor.backends import probe, self_check
from pymonitor.backends.probe import Condition, Probe


@pytest.mark.parametrize("has_kernels", [True, False])
def test_checks_wait_for_nothing_until_they_are_read(card, monkeypatch, has_kernels):
    monkeypatch.setattr(probe, "_SLOTS_A_BUFFER", 2)
    if not has_kernels:
        monkeypatch.setitem(self_check._obstacles, card.device, "of a test")
    self_check.kernel_obstacle(card.device)
    rows = [[1, 3e38], [-math.inf, 0], [math.inf, math.nan], [0, 0], [math.nan, 1]]
    tensors, checks = [torch.tensor(row, device=card.device).float() for row in rows], Probe()
    with card.no_reads():
        assert list(map(checks.check, tensors)) == list(range(5))
    checks.read()
    assert checks.conditions == list(map(Condition, (0, 1, 2, 0, 2)))

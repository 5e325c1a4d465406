import numpy as np
import pytest

from tests.checks.curve.curves import (
    STEPS,
    findings_for,
    healthy,
    noise,
)
from tests.support import codes, only


def test_slowdown_is_told_from_a_busy_spell():
    steady = 0.01 * np.exp(np.abs(noise(0.2)))
    busy = steady * np.where((STEPS > 400) & (STEPS < 700), 4, 1)
    assert findings_for(healthy(), seconds=busy) == []
    finding = only(findings_for(healthy(), seconds=steady * (1 + STEPS / 100)), "slowdown")
    assert finding.severity == "warning"


def test_machine_that_gets_busy_raises_no_warning():
    seconds, waits = np.where(STEPS < 600, 0.1, 0.4), np.full(1000, 1e-4)
    assert [f.severity for f in findings_for(healthy(), seconds=seconds)] == ["info"]
    waits[500] = 3
    findings = findings_for(healthy(), seconds=waits + 1e-3, wait=waits, epoch=0 * STEPS)
    assert codes(findings, at_least="warning") == []


@pytest.mark.parametrize(
    ("columns", "cause", "severity"),
    [
        ({"hooks": STEPS}, "hook_leak", "warning"),
        ({"wait": STEPS / 1e5}, "data_stall", "warning"),
        ({"samples": 10 + STEPS}, "batch_size", "info"),
        ({"memory": 1e9 + 1e6 * STEPS}, "memory_growth", "warning"),
        ({}, None, "info"),
    ],
)
def test_cause_is_named_from_what_else_grows(columns, cause, severity):
    findings = findings_for(healthy(), seconds=0.007 + STEPS / 1e5, **columns)
    finding = only(findings, "slowdown")
    assert (finding.evidence["cause"], finding.severity) == (cause, severity)

"""Tracing on a device, whose backward pass has a thread of its own."""

import pytest

from benchmarks.tracing import cases
from pymonitor import trace_nonfinite

pytestmark = [pytest.mark.emulator_only, pytest.mark.filterwarnings("ignore:std")]

# These ask for a device below the disguise. tests/diagnosis runs every case, also on a card.
EMULATED = [name for name in cases.CASES if "cast" not in name and "checkpoint" not in name]


@pytest.mark.parametrize("name", EMULATED)
def test_line_is_named_from_checks_that_the_kernel_made(card, name):
    case = cases.CASES[name]
    with trace_nonfinite() as trace, card.running_behind():
        case.run(card.device)
    evidence = trace.finding.evidence
    assert (evidence["op"], evidence["phase"]) == (case.op, case.phase)
    assert (evidence["file"], evidence["line"]) == (cases.__file__, case.line)

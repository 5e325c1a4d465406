import pytest
import torch

from benchmarks.loops.parts import adam, descend, mlp, values
from pymonitor import MonitoredOptimizer
from tests.checks.loop.programs import assert_judged_rightly, each_program
from tests.support import codes

pytestmark = pytest.mark.on_both_threads


@each_program("loss_broadcast")
def test_mistake_is_named_and_correct_program_is_not(program, caplog):
    assert_judged_rightly(program, caplog)


@pytest.mark.parametrize(
    ("criterion", "is_mistake"),
    [
        (lambda column, y: (column - y).square().mean(), True),
        (lambda column, y: (column.squeeze(1)[:, None] - y).square().mean(), False),
        (lambda column, y: ((column - y).square() * torch.eye(8)).mean(), False),
    ],
    ids=["plain", "an axis that was asked for", "weighted pairs"],
)
def test_pairs_that_look_meant_are_no_mistake(criterion, is_mistake):
    optimizer = MonitoredOptimizer(adam(model := mlp(1)), model)
    for x, y in values(20):
        descend(optimizer, criterion(model(x), y))
    assert ("loss_broadcast" in codes(optimizer.findings())) == is_mistake

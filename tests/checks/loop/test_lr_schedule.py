import pytest
import torch
from torch.nn import functional as F

from benchmarks.loops.parts import classes, descend, mlp
from pymonitor import MonitoredOptimizer
from tests.checks.loop.programs import assert_judged_rightly, each_program
from tests.support import codes

pytestmark = pytest.mark.on_both_threads


@each_program("lr_schedule", also_quick=("range_test_of_the_learning_rate",))
def test_mistake_is_named_and_correct_program_is_not(program, caplog):
    assert_judged_rightly(program, caplog)


@pytest.mark.parametrize(
    ("stages", "is_mistake"),
    [
        ({1e-3: 20, 0.0: 12}, False),
        ({1e-3: 20, 0.0: 13}, True),
        ({1e-3: 280, 1e-8: 40, 1e-10: 16}, False),
        ({1e-3: 280, 1e-8: 40, 1e-10: 17}, True),
    ],
    ids=["a short pause", "a long one", "a slow ending", "one that goes on"],
)
def test_how_long_the_rate_may_stay_at_nothing(stages, is_mistake):
    optimizer = MonitoredOptimizer(torch.optim.SGD((model := mlp()).parameters(), 1e-3), model)
    for rate, steps in stages.items():
        optimizer.param_groups[0]["lr"] = rate
        for x, y in classes(steps):
            descend(optimizer, F.cross_entropy(model(x), y))
    assert ("lr_schedule" in codes(optimizer.findings())) == is_mistake

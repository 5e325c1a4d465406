import pytest
from torch.nn import functional as F

from benchmarks.loops.parts import adam, classes, mlp
from pymonitor import MonitoredOptimizer
from tests.checks.loop.programs import assert_judged_rightly, each_program
from tests.support import only

pytestmark = pytest.mark.on_both_threads


@each_program("stale_gradients")
def test_mistake_is_named_and_correct_program_is_not(program, caplog):
    assert_judged_rightly(program, caplog)


def test_parameter_is_named_though_a_smaller_one_is_cleared():
    optimizer = MonitoredOptimizer(adam(model := mlp()), model)
    for x, y in classes(20):
        model.head.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert only(optimizer.findings(), "stale_gradients").evidence == {"parameter": "body.bias"}

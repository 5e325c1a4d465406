import pytest
from torch import nn
from torch.nn import functional as F

from benchmarks.loops.parts import (
    adam,
    classes,
    descend,
    mlp,
)
from pymonitor import MonitoredOptimizer
from pymonitor.records import FROM_LOOP
from tests.checks.loop.programs import assert_judged_rightly, each_program
from tests.support import codes, only

pytestmark = pytest.mark.on_both_threads


@each_program(
    "no_gradient",
    also_quick=(
        "critic_that_starts_late",
        "wgan_with_a_gradient_penalty_and_one_optimizer",
        "head_on_a_detached_backbone_in_eval_mode",
        "byol",
    ),
)
def test_mistake_is_named_and_correct_program_is_not(program, caplog):
    assert_judged_rightly(program, caplog)


def test_unused_head_is_noted_until_it_gets_a_gradient():
    model = nn.ModuleDict({"first": mlp(), "second": mlp()})
    optimizer = MonitoredOptimizer(adam(model), model)
    for x, y in classes(20):
        descend(optimizer, F.cross_entropy(model.first(x), y))
    finding = only(optimizer.findings(), "no_gradient")
    assert (finding.severity, finding.evidence["parameters"][0]) == ("info", "second.body.weight")
    descend(optimizer, F.cross_entropy(model.second(x), y))
    assert not set(codes(optimizer.findings())) & set(FROM_LOOP)

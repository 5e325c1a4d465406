import pytest
from torch import nn
from torch.nn import functional as F

from benchmarks.loops.parts import adam, classes, descend, mlp
from pymonitor import MonitoredOptimizer
from tests.checks.loop.programs import assert_judged_rightly, each_program
from tests.support import codes, only

pytestmark = pytest.mark.on_both_threads


@each_program("wrong_loss_input")
def test_mistake_is_named_and_correct_program_is_not(program, caplog):
    assert_judged_rightly(program, caplog)


def findings_with(model, criterion):
    optimizer = MonitoredOptimizer(adam(model), model)
    for x, y in classes(20):
        descend(optimizer, criterion(model(x), y))
    return optimizer.findings()


def test_evidence_names_the_softmax_module():
    finding = only(findings_with(mlp(squash=nn.Softmax(1)), F.cross_entropy), "wrong_loss_input")
    assert finding.evidence == {"kind": "softmax_into_cross_entropy", "module": "squash"}


def test_nll_loss_may_pick_out_a_score_that_is_to_be_lowered():
    findings = findings_with(mlp(), lambda scores, wrong: -F.nll_loss(scores, wrong))
    assert "wrong_loss_input" not in codes(findings)

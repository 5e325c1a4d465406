import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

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


class Checkpointed(nn.Module):
    """A frozen embedding, a block in a checkpoint, and a head."""

    def __init__(self, is_reentrant):
        super().__init__()
        self.embed = nn.Embedding(8, 4).requires_grad_(False)
        self.block, self.head = nn.Linear(4, 4), nn.Linear(4, 1)
        self.is_reentrant = is_reentrant

    def features(self, tokens):
        return checkpoint(self.block, self.embed(tokens), use_reentrant=self.is_reentrant)


def gradient_findings(optimizer, loss_of, steps=24):
    for _ in range(steps):
        optimizer.observe(loss := loss_of(torch.randint(8, (4,))).square().mean())
        descend(optimizer, loss)
    return [finding for finding in optimizer.findings() if finding.code == "no_gradient"]


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    ("is_reentrant", "is_meant_to_train", "expected"),
    [
        (True, True, [("warning", "checkpoint")]),
        (True, False, [("info", "unused")]),
        (False, True, []),
    ],
)
def test_block_that_a_reentrant_checkpoint_cuts_off(is_reentrant, is_meant_to_train, expected):
    model = Checkpointed(is_reentrant)
    features = torch.set_grad_enabled(is_meant_to_train)(model.features)
    optimizer = MonitoredOptimizer(adam(model), model)
    found = gradient_findings(optimizer, lambda tokens: model.head(features(tokens)))
    assert [(each.severity, each.evidence["kind"]) for each in found] == expected
    assert all(each.evidence["parameters"] == ["block.weight", "block.bias"] for each in found)


@pytest.mark.parametrize("is_empty", [True, False])
def test_frozen_model_is_named_until_it_is_unfrozen(is_empty, tmp_path):
    model = nn.Linear(1, 1).requires_grad_(False)
    inner = torch.optim.Adam([{"params": [] if is_empty else list(model.parameters())}])
    optimizer = MonitoredOptimizer(inner, model, log_dir=tmp_path)

    def loss_of(tokens):
        return model(tokens[:, None].float().requires_grad_())

    (finding,) = gradient_findings(optimizer, loss_of)
    assert (finding.severity, finding.evidence["kind"]) == ("warning", "frozen")
    assert "The no_gradient finding says why" in only(optimizer.findings(), "dead_run").message
    model.requires_grad_()
    if is_empty:
        optimizer.add_param_group({"params": list(model.parameters())})
    with optimizer:
        assert gradient_findings(optimizer, loss_of) == []


def test_frozen_part_with_an_optimizer_of_its_own_is_no_mistake():
    model = Checkpointed(is_reentrant=False)
    optimizer = MonitoredOptimizer(adam(model.embed), model)
    assert gradient_findings(optimizer, model.features) == []

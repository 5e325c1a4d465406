"""Optimizers that step copies of the weights. See Note [Master copies]."""

import json
import math

import pytest
import torch
from torch import nn

from tests.distributed.launch import torchrun
from tests.run.programs import Watched, loss_on, make_loader, watch_unchanged
from tests.support import codes


def train(scale=lambda loss: loss, unscale=1.0, bad=None, accumulation=1, seed=None):
    """As apex does it: the program copies the gradients, and leaves out a step that has a NaN."""
    model, losses, norms, total = nn.Linear(4, 1), [], [], 0.0
    master = nn.utils.parameters_to_vector(model.parameters()).detach().requires_grad_()
    optimizer = torch.optim.SGD([master], 0.05)
    for number, batch in enumerate(make_loader(bad), 1):
        scale(loss := loss_on(model, batch)).backward(seed)
        total += loss.item()
        if number % accumulation:
            continue
        master.grad = torch.cat([p.grad.flatten() for p in model.parameters()]) / unscale
        model.zero_grad()
        if master.grad.isfinite().all():
            optimizer.step()
            nn.utils.vector_to_parameters(master.detach().clone(), model.parameters())
            losses.append(total)
            norms.append(master.grad.norm().item())
        total = 0.0
    return {"losses": losses, "norms": norms}


@pytest.mark.parametrize(
    "scaling",
    [
        {"scale": lambda loss: loss * 1024},
        {"scale": lambda loss: (torch.tensor(2048.0) * loss).double() / 2},
        {"seed": torch.tensor(1024.0)},
    ],
)
def test_loss_that_the_program_scales_itself_is_left_out(tmp_path, scaling):
    run = watch_unchanged(lambda: train(unscale=1024, **scaling), tmp_path)
    assert run.column("loss") == [None] * 10
    assert run.column("grad_norm") == pytest.approx(run.result["norms"])
    assert "leaves out a loss that may have been multiplied by a loss scale" in run.said
    assert "cannot tell which tensor" not in run.said


def test_loss_of_a_step_that_the_program_skips_is_not_added_to_the_next(tmp_path):
    run = watch_unchanged(lambda: train(bad=math.nan), tmp_path)
    expected = run.result["losses"]
    assert run.column("loss") == [*expected[:5], None, *expected[6:]]
    assert "steps which the program has skipped" in run.said
    assert {"nonfinite", "dead_run"}.isdisjoint(codes(run.findings()))


def test_accumulated_loss_is_recorded_once_its_number_of_passes_is_known(tmp_path):
    run = watch_unchanged(lambda: train(accumulation=2), tmp_path)
    assert run.column("loss") == [None, *run.result["losses"][1:]]


def test_loss_that_is_multiplied_is_recorded_for_the_models_own_weights(tmp_path):
    def program():
        optimizer = torch.optim.SGD((model := nn.Linear(4, 1)).parameters())
        (loss := loss_on(model, next(iter(make_loader()))) * 8).backward()
        optimizer.step()
        return [loss.item()]

    run = watch_unchanged(program, tmp_path)
    assert run.column("loss") == run.result


@pytest.mark.slow
def test_ranks_get_the_whole_norm_or_are_told_that_nothing_is_recorded(tmp_path):
    torchrun(2, "-m", "tests.run.sharded_optimizers", str(tmp_path))

    def load(name):
        return Watched(*json.loads((tmp_path / f"{name}.json").read_text()), tmp_path / name)

    for run in map(load, ("zero_redundancy", "whole_copies")):
        assert run.column("grad_norm") == pytest.approx(run.result)
        assert None not in run.column("loss")
        assert codes(run.findings()) == []
        assert "pymonitor run:" not in run.said
    for name, reason in (("fsdp1", "FSDP1"), ("shares_of_copies", "may hold only a share")):
        assert reason in load(name).said
        assert not (tmp_path / name / "steps.jsonl").exists()

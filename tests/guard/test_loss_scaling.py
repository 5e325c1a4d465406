import copy
import functools
import math

import pytest
import torch
from torch import optim

from pymonitor import MonitoredOptimizer, Policy, TrainingDiverged
from tests.support import (
    assert_bit_identical,
    codes,
    loss_on,
    make_batch,
    make_norm_model,
    snapshot,
    train_step,
)

OPTIMIZERS = {
    "fused AdamW": functools.partial(optim.AdamW, fused=True, eps=0.1),
    "AdamW": functools.partial(optim.AdamW, eps=0.1),
    "SGD": functools.partial(optim.SGD, lr=0.1),
}


class ScaledRun:
    def __init__(self, make=optim.AdamW, scale=2.0**16, **arguments):
        self.model = make_norm_model()
        self.optimizer = MonitoredOptimizer(make(self.model.parameters()), self.model, **arguments)
        self.scaler = torch.amp.GradScaler("cpu", scale)

    def step(self, seed=0, unscale=False, overflow=False, dtype=None):
        self.optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = loss_on(self.model, make_batch(seed))
        self.scaler.scale(loss).backward()
        if overflow:
            self.model[0].bias.grad[0] = math.inf
        if unscale:
            self.scaler.unscale_(self.optimizer)
        self.scaler.step(self.optimizer, loss=loss)
        self.scaler.update()
        return self.optimizer.last_step()


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("max_norm", [None, 0.5])
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_gradients_are_unscaled_exactly_once_before_judging(make, max_norm, unscale):
    scaled, plain = (ScaledRun(make, policy=Policy(max_norm=max_norm)) for _ in range(2))
    for seed in range(10):
        record = scaled.step(seed, unscale)
        train_step(plain.model, plain.optimizer, make_batch(seed))
        expected = plain.optimizer.last_step()
        assert record.action == expected.action
        assert record.grad_norms == pytest.approx(expected.grad_norms, rel=1e-4, abs=1e-6)
    torch.testing.assert_close(scaled.model.state_dict(), plain.model.state_dict())


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_overflow_is_a_quiet_skip_that_restores_statistics(make, unscale, caplog):
    run = ScaledRun(make, policy=Policy(on_nonfinite="raise"))
    run.step(unscale=unscale)
    before = snapshot(run.model, run.optimizer)
    record = run.step(unscale=unscale, overflow=True)
    assert (record.action, record.reason) == ("skip", "overflow")
    assert_bit_identical(snapshot(run.model, run.optimizer), before)
    assert run.scaler.get_scale() == 2.0**15
    assert codes(run.optimizer.findings()) == []
    assert run.optimizer.close()
    assert caplog.messages == []


def test_float16_finds_its_scale_by_overflowing():
    run = ScaledRun(scale=2.0**24)
    reasons = [run.step(seed, dtype=torch.float16).reason for seed in range(30)]
    assert reasons[:3] == ["overflow"] * 3
    assert "overflow" not in reasons[-5:]
    assert run.scaler.get_scale() == 2.0 ** (24 - reasons.count("overflow"))


def test_streak_of_overflows_ends_the_run_and_leaves_no_stale_scale():
    run = ScaledRun(policy=Policy(max_consecutive_skips=3))
    expected = copy.deepcopy(run).step().grad_norm
    run.step(overflow=True)
    run.step(overflow=True)
    with pytest.raises(TrainingDiverged, match="overflowed"):
        run.step(overflow=True)
    assert run.step().grad_norm == pytest.approx(expected)


def test_bfloat16_needs_no_scaler():
    run = ScaledRun()
    run.scaler = torch.amp.GradScaler("cpu", enabled=False)
    assert run.step(dtype=torch.bfloat16).action == "apply"
    assert run.step(dtype=torch.bfloat16, overflow=True).reason == "nonfinite_grad"

"""decide(), through scripted norms and losses."""

import functools
import math
import random

import pytest
import torch

from pymonitor import Policy
from tests.support import Run

SGD = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)


def play(run, level, steps, loss=1.0, seed=0):
    noise = random.Random(seed)
    return [run.step(level * noise.lognormvariate(0, 0.1), loss) for _ in range(steps)]


def settled(**policy):
    run = Run(policy=Policy(**policy))
    play(run, 1, 300)
    return run


def test_ordinary_noise_is_left_alone():
    assert {record.action for record in play(Run(), 1, 1000)} == {"apply"}


@pytest.mark.parametrize("on_spike", ["clip", "skip"])
@pytest.mark.parametrize("factor", [0.01, 2, 10, 100])
def test_lasting_change_of_level_is_accepted_within_300_steps(factor, on_spike):
    records = play(settled(on_spike=on_spike), factor, 400, seed=1)
    assert sum(record.action == "skip" for record in records) <= 20
    assert {record.action for record in records[300:]} == {"apply"}


def test_one_spike_does_not_hide_the_next():
    run = settled()
    first = run.step(1000)
    play(run, 1, 50)
    second = run.step(100)
    for record in (first, second):
        assert (record.action, record.reason) == ("clip", "grad_spike")
        assert record.grad_norm * record.clip_coef == pytest.approx(1 / 1.5, rel=0.05)


def test_high_norm_is_brought_down_to_the_runs_own_ceiling():
    record = settled().step(5)
    assert (record.action, record.reason) == ("clip", "adaptive")
    assert 5 * record.clip_coef == pytest.approx(1.5, rel=0.05)


@pytest.mark.parametrize(("on_spike", "action"), [("skip", "skip"), ("log", "apply")])
def test_policy_says_what_becomes_of_a_spike(on_spike, action):
    record = settled(on_spike=on_spike).step(1000)
    assert (record.action, record.reason, record.clip_coef) == (action, "grad_spike", 1)


@pytest.mark.parametrize(
    ("usual", "spike"), [(1e-6, 1e-4), (1e6, 1e8), (-3.0, 50.0), (0.0, 1.0), (-1e-3, 1.0)]
)
def test_loss_spike_with_an_ordinary_gradient_is_recorded_in_any_units(usual, spike):
    run = Run()
    assert {record.reason for record in play(run, 1, 100, usual)} == {None}
    assert run.step(1, spike).reason == "loss_spike"
    assert run.step(1, usual).reason is None


def test_loss_that_crosses_zero_is_no_spike():
    run, noise = Run(), random.Random(0)
    records = [run.step(1, 1 - step / 100 + noise.gauss(0, 0.05)) for step in range(300)]
    assert {record.reason for record in records} == {None}


def test_nonfinite_steps_leave_no_trace_in_later_verdicts():
    clean, disturbed = settled(), settled()
    disturbed.step(math.nan)
    disturbed.step(1e9, math.inf)
    assert disturbed.step(5).clip_coef == pytest.approx(clean.step(5).clip_coef, rel=1e-6)


def test_corrupt_first_batch_is_limited_and_does_not_become_the_usual():
    run = Run()
    first = run.step(1e8, 1e9)
    assert first.grad_norm * first.clip_coef == pytest.approx(10)
    play(run, 1, 5)
    assert run.step(100).reason == "grad_spike"


def test_first_sgd_steps_move_the_weights_by_a_small_share():
    run = Run(SGD)
    weight_norm = torch.nn.utils.get_total_norm(run.model.parameters()).item()
    record = run.step(5)
    assert 0.1 / (1 - 0.9) * 5 * record.clip_coef == pytest.approx(0.03 * weight_norm)

"""decide(), through scripted norms and losses."""

import functools
import math
import random

import pytest
import torch

from pymonitor import Policy
from tests.support import Run, make_norm_model, set_gradients

SGD = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)
SLOW_SGD = functools.partial(torch.optim.SGD, lr=1e-3)
LONGEST_BURST = 54
CAPPED_SHARE = 0.075
either_ceiling = pytest.mark.parametrize("max_norm", [None, "auto"])


def play(run, level, steps, loss=1.0, seed=0, spread=0.1):
    noise = random.Random(seed)
    return [run.step(level * noise.lognormvariate(0, spread), loss) for _ in range(steps)]


def settled(make=torch.optim.AdamW, level=1, **policy):
    run = Run(make, policy=Policy(**policy))
    play(run, level, 100)
    return run


def actions(records):
    return {record.action for record in records}


def applied_norm(record):
    return record.grad_norm * record.clip_coef


def share_of_weights(norm):
    """How far a gradient of this norm moves them under SGD."""
    return 0.1 / (1 - 0.9) * norm / torch.nn.utils.get_total_norm(Run().model.parameters()).item()


@either_ceiling
def test_ordinary_noise_is_left_alone(max_norm):
    assert actions(play(Run(policy=Policy(max_norm=max_norm)), 1, 1000)) == {"apply"}


@pytest.mark.parametrize("make", [torch.optim.AdamW, SLOW_SGD])
@pytest.mark.parametrize("level", [1e-8, 1, 30])
def test_heavy_tails_that_come_from_hard_batches_are_left_alone(make, level):
    run, noise = Run(make), random.Random(0)
    play(run, 20 * level, 5, loss=20 * level)  # untrained
    sizes = [level * noise.lognormvariate(0, 1) for _ in range(400)]
    assert actions(run.step(size, size) for size in sizes) == {"apply"}


def test_cliff_under_adam_caps_the_next_200_steps_but_spares_ordinary_ones():
    run = settled()
    cliff = run.step(20)
    assert (cliff.action, applied_norm(cliff)) == ("clip", pytest.approx(1.5, rel=0.05))
    record = run.step(3)
    assert (record.action, record.reason) == ("clip", "overshoot")
    assert applied_norm(record) == pytest.approx(1.5, rel=0.05)
    assert actions(play(run, 1, 200)) == {"apply"}
    assert run.step(3).action == "apply"


@either_ceiling
@pytest.mark.parametrize("on_spike", ["clip", "skip"])
@pytest.mark.parametrize("factor", [0.01, 2, 10, 100])
def test_lasting_change_of_level_is_accepted_within_300_steps(factor, on_spike, max_norm):
    records = play(settled(on_spike=on_spike, max_norm=max_norm), factor, 330, seed=1)
    assert sum(record.action == "skip" for record in records) <= LONGEST_BURST
    assert actions(records[300:]) == {"apply"}


@pytest.mark.parametrize("make", [torch.optim.AdamW, SLOW_SGD])
@pytest.mark.parametrize(("factor", "loss"), [(100, 1), (1e8, None), (1e4, 1e12)])
def test_lasting_change_of_any_size_is_accepted_once_it_has_outlasted_a_burst(make, factor, loss):
    assert actions(play(settled(make), factor, 100, loss)[LONGEST_BURST + 1 :]) == {"apply"}


@pytest.mark.parametrize("length", [2, 6, 25, 50])
@pytest.mark.parametrize("loss", [1e4, None])
def test_burst_is_held_to_the_usual_norm_and_so_is_the_next(length, loss):
    run = settled()
    for _ in range(2):
        first, *later = map(applied_norm, play(run, 100, length, loss))
        assert first < 5  # it may yet be a lone spike
        assert max(later) < 1.2
        assert actions(play(run, 1, 250)[200:]) == {"apply"}


def learning(make=torch.optim.AdamW, **policy):
    """Its loss has fallen, so its ordinary batches have something to teach."""
    run = Run(make, policy=Policy(**policy))
    play(run, 1, 30, loss=5.0)
    play(run, 1, 70)
    return run


def test_dense_corruption_is_held_down_for_as_long_as_it_comes():
    run, noise = learning(), random.Random(0)
    rows = [noise.choice([0, 0, 0, 0, 1, 1, 2]) for _ in range(400)]
    records = [run.step(1 + 60 * count, 1 + 3e4 * count) for count in rows]
    assert max(map(applied_norm, records)) < 1.5


def test_dense_outliers_are_the_task_where_ordinary_batches_teach_nothing():
    run = Run()
    records = [run.step(*((200, 3e5) if step % 5 == 4 else (0.1, 0.01))) for step in range(100)]
    assert actions(records[30:]) == {"apply"}


def test_parameters_that_are_unfrozen_may_bring_far_larger_gradients():
    run = Run()
    for step in range(110):
        set_gradients(run.model, 1 if step < 100 else 100, step)
        run.model[0].weight.grad = None if step < 100 else run.model[0].weight.grad
        run.optimizer.step(loss=1.0)
    assert run.optimizer.summary()["clipped"] == 0


def test_gradients_as_large_as_the_runs_first_are_no_cause_to_act():
    run = settled()
    play(run, 1e-4, 200, loss=1e-4)
    assert run.step(5, 3.0).action == "apply"


@pytest.mark.parametrize(("max_norm", "norms"), [(None, (2.5, 9.5)), ("auto", (1 / 1.5, 1 / 1.5))])
def test_one_spike_does_not_hide_the_next(max_norm, norms):
    run = settled(max_norm=max_norm)
    first = run.step(1000, 300.0)
    play(run, 1, 50)
    second = run.step(200, 60.0)
    for record, norm in zip((first, second), norms, strict=True):
        assert (record.action, record.reason) == ("clip", "grad_spike")
        assert applied_norm(record) == pytest.approx(norm, rel=0.05)


def recurring(run, norm, loss):
    return [(play(run, 1, 19), run.step(norm, loss))[1] for _ in range(8)]


def test_rare_spike_that_keeps_coming_back_is_let_through():
    spikes = recurring(settled(), 1000, 300.0)
    assert [record.action for record in spikes] == ["clip"] * 3 + ["apply"] * 5


@pytest.mark.parametrize(
    ("make", "policy", "loss"),
    [
        (torch.optim.AdamW, {"max_norm": "auto"}, 300.0),
        (torch.optim.AdamW, {}, 1e5),
        (functools.partial(torch.optim.SGD, lr=0.01), {}, None),
    ],
    ids=["on request", "an absurd loss", "a step larger than the weights"],
)
def test_spike_that_is_held_down_however_often_it_comes(make, policy, loss):
    assert max(map(applied_norm, recurring(learning(make, **policy), 1000, loss))) < 1.1


def test_high_norm_is_brought_down_to_the_runs_own_ceiling_only_on_request():
    assert settled().step(5).action == "apply"
    for on_spike in ("clip", "log"):
        record = settled(max_norm="auto", on_spike=on_spike).step(5)
        assert (record.action, record.reason) == ("clip", "adaptive")
        assert applied_norm(record) == pytest.approx(1.5, rel=0.05)


@pytest.mark.parametrize(("on_spike", "action"), [("skip", "skip"), ("log", "apply")])
def test_policy_says_what_becomes_of_a_spike(on_spike, action):
    record = settled(on_spike=on_spike).step(1000)
    assert (record.action, record.reason, record.clip_coef) == (action, "grad_spike", 1)


def test_spike_that_would_do_no_damage_is_recorded_and_applied():
    record = settled().step(20, 25.0)
    assert (record.action, record.reason) == ("apply", "grad_spike")


@pytest.mark.parametrize("seed", range(3))
def test_on_spike_skip_skips_exactly_the_steps_that_are_recorded_as_spikes(seed):
    run, noise = settled(on_spike="skip"), random.Random(seed)
    sizes = [[noise.choice([1] * 12 + [4, 20, 1e3]) for _ in range(2)] for _ in range(300)]
    records = [run.step(norm, float(loss)) for norm, loss in sizes]
    spikes = [record for record in records if record.reason in ("grad_spike", "loss_spike")]
    assert {record.reason for record in spikes} == {"grad_spike", "loss_spike"}
    assert spikes == [record for record in records if record.action == "skip"]


@pytest.mark.parametrize(
    ("usual", "spike"), [(1e-6, 1e-4), (1e6, 1e8), (-3.0, 50.0), (0.0, 1.0), (-1e-3, 1.0)]
)
def test_loss_spike_with_an_ordinary_gradient_is_recorded_in_any_units(usual, spike):
    run = Run()
    assert {record.reason for record in play(run, 1, 100, usual)[10:]} == {None}
    record = run.step(1, spike)
    assert (record.action, record.reason) == ("apply", "loss_spike")
    assert run.step(1, usual).reason is None


def test_loss_that_crosses_zero_is_no_spike():
    run, noise = Run(), random.Random(0)
    records = [run.step(1, 1 - step / 100 + noise.gauss(0, 0.05)) for step in range(300)]
    assert {record.reason for record in records} == {None}


@either_ceiling
def test_nonfinite_steps_leave_no_trace_in_later_verdicts(max_norm):
    clean, disturbed = settled(max_norm=max_norm), settled(max_norm=max_norm)
    disturbed.step(math.nan)
    disturbed.step(1e9, math.inf)
    assert disturbed.step(500).clip_coef == pytest.approx(clean.step(500).clip_coef, rel=1e-6)


@either_ceiling
def test_corrupt_first_batch_is_limited_and_does_not_become_the_usual(max_norm):
    run = Run(policy=Policy(max_norm=max_norm))
    assert applied_norm(run.step(1e8, 1e9)) == pytest.approx(1)
    play(run, 1, 5)
    assert run.step(100).reason == "grad_spike"
    assert applied_norm(run.step(1e8, 1e9)) < 1.1


def test_high_first_norm_does_not_hide_a_later_spike():
    run = Run()
    run.step(500, 1.0)
    play(run, 1, 5)
    assert run.step(20, 25.0).reason == "grad_spike"


def test_spikes_are_recorded_again_soon_after_a_lasting_change():
    run = settled()
    play(run, 100, LONGEST_BURST + 16)
    assert run.step(2000, 25.0).reason == "grad_spike"


def test_large_units_cost_ten_steps_and_none_under_sgd_with_a_rate_to_match():
    assert [r.action for r in play(Run(), 1e8, 30, 1e9)] == ["clip"] * 10 + ["apply"] * 20
    assert actions(play(Run(functools.partial(SGD, lr=1e-10)), 1e8, 30, 1e9)) == {"apply"}


def test_first_sgd_steps_move_the_weights_by_a_small_share_only_on_request():
    assert Run(SGD).step(5).action == "apply"
    run = Run(SGD, policy=Policy(max_norm="auto"))
    assert share_of_weights(applied_norm(run.step(5))) == pytest.approx(0.03)


@pytest.mark.parametrize("on_spike", ["clip", "skip"])
def test_sgd_that_would_diverge_is_held_until_it_stops_overshooting(on_spike):
    run = Run(SGD, policy=Policy(on_spike=on_spike))
    records = [run.step(norm, 5.0) for norm in [50] + [12] * 300 + [5] * 220]
    assert {record.reason for record in records[:400]} == {"overshoot"}
    assert actions(records[-5:]) == {"apply"}
    assert share_of_weights(applied_norm(records[0])) == pytest.approx(CAPPED_SHARE)


def test_cap_does_not_undo_the_decay_of_the_rate():
    run = Run(SGD)
    capped = applied_norm(run.step(50, 5.0))
    run.optimizer.param_groups[0]["lr"] = 0.01
    assert applied_norm(run.step(12, 5.0)) == pytest.approx(capped, rel=0.1)


@pytest.mark.parametrize(("share", "reason"), [(2, None), (4, "overshoot")])
def test_step_of_several_times_the_weights_starts_the_cap_whatever_its_loss(share, reason):
    run = settled(SGD, level=2)
    norm = share * torch.nn.utils.get_total_norm(run.model.parameters()).item()
    loss = norm / 4
    assert 0.1 * norm**2 > 4 * loss  # it overshoots
    run.step(norm, loss)
    assert run.step(3, 1.0).reason == reason


@pytest.mark.parametrize(("losses", "action"), [((-2, -2), "clip"), ((-2, 4), "apply")])
def test_cliff_counts_in_a_likelihood_but_not_in_a_loss_that_swings(losses, action):
    run = settled()
    for loss in losses * 150:
        run.step(1, loss)
    assert run.step(20, -2).action == action


def test_overshoot_behind_batch_norm_is_left_to_cure_itself():
    assert Run(SGD, make_norm_model()).step(50, 5.0).action == "apply"


def test_overshoots_now_and_then_do_not_keep_the_cap_on():
    run = Run(SGD)
    records = [run.step(norm, 5.0) for norm in [50] + ([5] * 9 + [12]) * 45]
    assert actions(records[-20:]) == {"apply"}


@either_ceiling
@pytest.mark.parametrize("other_rate", [0.0, 1e-5])
def test_slow_or_frozen_group_does_not_take_the_others_protection(other_rate, max_norm):
    def make(params):
        return SGD([{"params": [next(params)], "lr": other_rate}, {"params": params}])

    record = settled(make, 0.01, max_norm=max_norm).step(1e4)
    assert share_of_weights(applied_norm(record)) < 1.02 * CAPPED_SHARE


def test_corrupt_first_batch_of_a_warm_up_from_zero_stays_out_of_the_momentum():
    assert applied_norm(Run(functools.partial(SGD, lr=0.0)).step(1e8)) == pytest.approx(1)


def test_second_task_with_an_absurd_loss_is_accepted_if_it_is_frequent():
    run = settled()
    records = [run.step(*inputs) for inputs in [(1, 0.5), (1, 0.5), (300, 2e4)] * 30]
    assert (records[2].action, actions(records[-30:])) == ("clip", {"apply"})


class Lars(torch.optim.SGD):
    def step(self):
        pass


@pytest.mark.parametrize(
    ("make", "policy", "loss"),
    [
        (SGD, {}, -500.0),
        (SGD, {}, None),
        (SGD, {}, 500.0),
        (SGD, {"on_spike": "log"}, 5.0),
        (SGD, {"max_norm": 1}, 5.0),
        (functools.partial(Lars, lr=10), {}, 5.0),
        (lambda p: SGD([{"params": [next(p)]}, {"params": p, "lr": 1e-4}]), {}, 5.0),
    ],
)
def test_no_overshoot_is_claimed_without_proof(make, policy, loss):
    run = Run(make, policy=Policy(**policy))
    assert run.step(50, loss).reason == ("max_norm" if "max_norm" in policy else None)


def test_sgd_step_that_is_tiny_beside_the_weights_is_never_limited():
    assert settled(SLOW_SGD, level=1e-6).step(1).action == "apply"


def test_likelihood_that_has_gone_negative_is_still_kept_from_overshooting():
    run = settled(SGD, level=0.1)
    play(run, 0.1, 50, loss=-2.0)
    assert run.step(30, -1.0).action == "clip"
    assert run.step(0.5, -2.0).reason == "overshoot"

"""What a rewind must leave alone."""

import math

import pytest
import torch
from torch.optim import lr_scheduler

from benchmarks.guards.harness import train
from benchmarks.guards.ours import monitored
from benchmarks.guards.peers import unguarded
from benchmarks.guards.scenarios.generative import gan
from pymonitor import Policy
from pymonitor.guard.rewind import memory
from tests.rewind.training import RAISE, REWIND, Training, adamw, make_model, sgd, spoil
from tests.support import assert_bit_identical, only


@pytest.mark.parametrize(("make", "policy"), [(adamw, REWIND), (sgd, REWIND), (adamw, RAISE)])
def test_a_sound_run_with_restarts_and_a_bad_batch_is_bit_identical(make, policy):
    def train(policy):
        run = Training(make, policy, make_model(norm=True))
        run.schedulers.append(lr_scheduler.CosineAnnealingWarmRestarts(run.optimizer, 50))
        run.until(70).relabel = lambda targets: targets * math.nan
        run.until(72).relabel = lambda targets: targets
        return run.until(160)

    run = train(policy)
    assert_bit_identical(run.snapshot(), train(Policy()).snapshot())
    assert not run.found()


def on_new_data(policy=REWIND):
    run = Training(policy=policy).until(100)
    run.relabel = lambda targets: 300 - targets
    return run


def until_on_trial(run):
    """Returns the weights and the state that the trial has put aside."""
    abandoned = []
    run.inner.register_step_post_hook(lambda *_: abandoned.append(run.snapshot()))
    while not run.optimizer._recorder.divergence._rewinder.is_on_trial:
        assert run.until(run.steps + 1).steps < 140
    return abandoned[-1]


def test_old_weights_that_do_no_better_on_new_data_are_put_away_again():
    run = on_new_data()
    abandoned = until_on_trial(run)
    run.until(run.steps + 1)
    assert_bit_identical(run.snapshot(), abandoned)
    finding = only(run.found(), "rewind")
    assert (finding.severity, finding.evidence["kept"], run.rewinds) == ("info", False, 0)
    assert run.until(run.steps + 1).rate == 0.02


def test_new_data_costs_no_more_than_the_batch_of_each_trial():
    run = on_new_data().until(400)
    trials = len(run.found())
    twin = on_new_data(Policy()).until(400 - trials)
    assert (run.rewinds, run.rate) == (0, 0.02)
    assert 0 < trials < 10
    assert run.loss_at(0).item() == pytest.approx(twin.loss_at(0).item(), rel=0.03)


def test_close_ends_a_trial_on_the_runs_own_weights():
    run = on_new_data()
    abandoned = until_on_trial(run)
    run.optimizer.close()
    assert_bit_identical(run.snapshot(), abandoned)


def test_a_layer_that_the_program_resets_is_left_to_learn_again():
    run = Training().until(100)
    run.model[3].reset_parameters()
    assert run.until(200).is_well
    assert not run.found()


def test_too_little_memory_is_said_at_the_first_step_before_any_change(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 1000)
    run = Training()
    before = run.snapshot()
    for stop in (1, 2):
        with pytest.raises(MemoryError, match=r"GB of host memory for 3 snapshots.*\"raise\""):
            run.until(stop)
    assert_bit_identical(run.snapshot(), before)
    assert Training(policy=RAISE).until(2).steps == 2


def test_memory_that_fits_the_weights_but_not_the_state_is_said_at_the_first_step(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 3500)
    with pytest.raises(MemoryError, match="host memory"):
        Training().until(1)


def test_weights_that_the_program_loads_are_not_replaced_by_older_ones():
    run, other = Training().until(60), Training(lambda model: adamw(model), Policy())
    other.relabel = run.relabel = lambda targets: -targets
    other.until(80)
    run.model.load_state_dict(other.model.state_dict())
    run.optimizer.load_state_dict(other.optimizer.state_dict())
    run.steps = 80
    spoil(run.until(83).model[0].weight)
    run.until_rewound()
    torch.testing.assert_close(run.model.state_dict(), other.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("change", ["unfreeze", "add a group", "add an empty group"])
def test_a_change_of_parameters_during_a_trial_does_not_leave_the_old_weights(change):
    model = make_model()
    model[0].bias.requires_grad_(False)
    run = Training(model=model).until(100)
    run.relabel = lambda targets: 300 - targets
    abandoned = until_on_trial(run)
    if change == "unfreeze":
        model.requires_grad_()
    else:
        added = [] if "empty" in change else [torch.zeros(1, requires_grad=True)]
        run.optimizer.add_param_group({"params": added})
    run.set_rate(0.0)
    run.until(run.steps + 1)
    assert_bit_identical(run.snapshot()[0], abandoned[0])
    assert not only(run.found(), "rewind").evidence["kept"]


@pytest.mark.parametrize("then", ["close", "step"])
def test_weights_that_the_program_loads_during_a_trial_stay(then):
    run, best = on_new_data(), make_model().state_dict()
    until_on_trial(run)
    run.model.load_state_dict(best)
    run.set_rate(0.0)
    run.optimizer.close() if then == "close" else run.until(run.steps + 1)
    assert_bit_identical(run.model.state_dict(), best)


def test_weights_that_are_swapped_out_and_back_during_a_trial_are_still_put_away():
    run = on_new_data()
    abandoned = until_on_trial(run)
    run.model.load_state_dict(run.snapshot()[0])
    run.optimizer.close()
    assert_bit_identical(run.snapshot(), abandoned)
    assert "cut short" in only(run.found(), "rewind").message


def test_a_checkpoint_during_a_trial_is_warned_of_once(caplog):
    run = on_new_data()
    watch = run.optimizer._recorder.divergence
    watch.save()
    assert "on trial" not in caplog.text
    until_on_trial(run)
    watch.save(), watch.save()
    assert caplog.text.count("on trial") == 1


@pytest.mark.parametrize(("seed", "are_wrapped"), [(2, (True, False)), (4, (False, True))])
def test_a_gans_generator_or_critic_is_left_alone(seed, are_wrapped):
    def guard_with(policy):
        guards = iter(are_wrapped)
        return lambda model, optimizer: (
            monitored(model, optimizer, policy) if next(guards) else unguarded(model, optimizer)
        )

    assert train(gan, guard_with(REWIND), seed) == train(gan, guard_with(Policy()), seed)


def test_two_wrappers_in_turns_are_rewound_only_for_a_violent_fault():
    alone, first, second = Training(), Training(), Training()
    for step in range(1, 161):
        for run in (first, second):
            run.until(step)
        if step == 100:
            first.model[-1].weight.data.neg_()
            spoil(second.model[0].weight)
    alone.until(100).model[-1].weight.data.neg_()
    assert alone.until(160).found()
    assert (first.found(), second.rewinds) == ([], 1)

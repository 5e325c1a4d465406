"""What a rewind must leave alone."""

import math

import pytest
import torch
from torch.optim import lr_scheduler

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

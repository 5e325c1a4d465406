"""Running statistics, loss scaling, checkpoints and `track`, with the verdict on the device."""

import copy
import functools
import math

import pytest
import torch
from torch import nn, optim

from pymonitor import MonitoredOptimizer, Policy, TrainingDiverged, track
from tests.device.script import SCRIPT, ScriptedRun, assert_same_result
from tests.support import assert_bit_identical, make_batch, make_norm_model, snapshot, train_step

VALUES = [1, 1.5, math.nan, 1.2, 1e9, 1.1, math.inf]


def with_statistics(device, layers, dtype=torch.float32):
    model = nn.ModuleList(nn.BatchNorm1d(3) for _ in range(layers)).to(device, dtype)
    model[0].weight.grad = torch.ones_like(model[0].weight)
    return model, MonitoredOptimizer(optim.AdamW(model.parameters()), model)


def forward_with(model, value):
    for layer in model:
        layer.num_batches_tracked += 1
    model[-1].running_mean.fill_(value)


@pytest.mark.sanitized
@pytest.mark.parametrize(("layers", "dtype"), [(2, torch.bfloat16), (60, torch.float32)])
def test_statistics_are_restored_with_no_read(card, layers, dtype):
    with card:
        model, optimizer = with_statistics(card.device, layers, dtype)
        with card.no_reads():
            for value in VALUES:
                forward_with(model, value)
                optimizer.step()
        assert optimizer.sync_free
        assert optimizer.last_step().layer == str(layers - 1)
        assert {layer.num_batches_tracked.item() for layer in model} == {4}
        assert model[-1].running_mean.tolist() == pytest.approx([1.1] * 3, rel=0.01)


def test_statistics_are_restored_under_graph_replay(card):
    with card:
        model, _ = with_statistics(card.device, 2)
        optimizer = MonitoredOptimizer(optim.SGD(model.parameters()), model)
        optimizer.step()
        replay = card.capture(optimizer.step)
        for value in VALUES:
            forward_with(model, value)
            replay()
        assert optimizer.summary()["skipped"] == 3
        assert model[-1].running_mean.tolist() == pytest.approx([1.1] * 3)


def test_real_forward_pass_is_undone(card):
    with card:
        model = make_norm_model(card.device)
        optimizer = MonitoredOptimizer(optim.AdamW(model.parameters()), model)
        train_step(model, optimizer, make_batch(0).to(card.device))
        before = snapshot(model, optimizer)
        train_step(model, optimizer, make_batch(1, 1e6).to(card.device))
        assert_bit_identical(snapshot(model, optimizer), before)


class ScaledRun(ScriptedRun):
    def __init__(self, device, make, unscale):
        super().__init__(device, make)
        self.unscale = unscale
        self.scaler = torch.amp.GradScaler(torch.device(device).type, 1024)
        self.scaler.scale(self.loss)

    def step(self, index):
        gradients, loss = self.inputs[index]
        for param, gradient in zip(self.params, gradients, strict=True):
            param.grad = self.scaler.scale(gradient)
        if self.unscale:
            self.scaler.unscale_(self.optimizer)
        self.scaler.step(self.optimizer, loss=loss)
        self.scaler.update()


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("make", [optim.AdamW, functools.partial(optim.SGD, momentum=0.9)])
def test_loss_scaler_adds_no_read(card, make, unscale):
    expected = ScaledRun("cpu", make, unscale).play().result()
    assert expected["records"][0]["reason"] == "overflow"
    with card:
        run = ScaledRun(card.device, make, unscale)
        with card.no_reads():
            run.play()
        assert_same_result(run.result(), expected)


def test_loss_scaler_with_an_optimizer_that_must_wait(card):
    expected = ScaledRun("cpu", optim.RMSprop, False).play().result()
    with card:
        assert_same_result(ScaledRun(card.device, optim.RMSprop, False).play().result(), expected)


def test_resumed_run_is_the_uninterrupted_one(card):
    with card:
        whole, second = ScriptedRun(card.device).play(stop=30), ScriptedRun(card.device)
        second.model.load_state_dict(whole.model.state_dict())
        second.optimizer.load_state_dict(copy.deepcopy(whole.optimizer.state_dict()))
        with card.no_reads():
            for run in (whole, second):
                run.play(start=30)
        assert second.optimizer.summary() == whole.optimizer.summary()
        assert_bit_identical(second.result()["tensors"], whole.result()["tensors"])


def test_halt_that_was_not_yet_raised_survives_a_checkpoint_but_not_a_rollback(card):
    with card:
        policy = Policy(on_nonfinite="raise")
        run, resumed = (ScriptedRun(card.device, policy=policy) for _ in range(2))
        healthy = copy.deepcopy(run.optimizer.state_dict())
        resumed.optimizer.load_state_dict(run.play(stop=1).optimizer.state_dict())
        with pytest.raises(TrainingDiverged):
            resumed.optimizer.flush()
        run.optimizer.load_state_dict(healthy)
        assert run.play(1, 40).optimizer.summary()["skipped"] == 0


def test_track_adds_no_read_and_times_steps_on_the_device(card):
    with card:
        run = ScriptedRun(card.device)
        with card.no_reads():
            for index in track(range(20), run.optimizer):
                run.step(index)
        assert run.optimizer.flush()
    assert len(SCRIPT) > len(run.records) == 20
    assert all(r.scalars()["pymonitor/step_seconds"] > 0 for r in run.records[1:])


def test_state_that_is_loaded_again_is_completed_again(card):
    script = [(1, 1.0), (math.nan, 1.0), (1, 1.0)]

    make = functools.partial(optim.SGD, momentum=0.9)

    def play(run):
        fresh = copy.deepcopy(run.optimizer.state_dict())
        run.play(stop=1).optimizer.load_state_dict(fresh)
        return run.play(start=1)

    expected = play(ScriptedRun("cpu", make, script)).result()
    with card:
        run = ScriptedRun(card.device, make, script)
        with card.running_behind():
            play(run)
        assert_same_result(run.result(), expected)


def test_loss_observed_on_the_other_side_of_a_capture_is_refused(card):
    with card:
        run = ScriptedRun(card.device, optim.SGD).play(1, 2)
        card.capture(lambda: run.optimizer.observe(run.loss))
        with pytest.raises(RuntimeError, match="exactly when"):
            run.optimizer.step()


def test_replays_after_close_are_still_recorded(card):
    with card:
        run = ScriptedRun(card.device, optim.SGD).play(1, 2)
        replay = card.capture(run.optimizer.step)
        assert run.optimizer.close()
        replay()
        assert run.optimizer.flush()
        assert len(run.records) == 2

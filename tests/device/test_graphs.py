"""A step that is captured once and replayed."""

import functools
import gc
import json
import math
import time

import pytest
import torch
from torch import optim

from pymonitor import LossStats, MonitoredOptimizer, Policy, TrainingDiverged, grad_stats
from pymonitor.backends.base import HALT_LAG
from tests.device.script import BAD, GOOD, ScriptedRun, assert_same_result
from tests.device.test_statistics import VALUES, forward_with, with_statistics

pytestmark = pytest.mark.filterwarnings(
    "ignore:The CUDA Graph is empty", "ignore:This instance was constructed with capturable=True"
)


def test_graph_replays_good_nan_and_good_steps(card):
    script = [GOOD, (1.1, 2.0), BAD, (0.9, 3.0), (1, math.inf), GOOD]
    expected = ScriptedRun("cpu", script=script)
    for index in range(len(script)):
        expected.step(index)
    make = functools.partial(optim.AdamW, capturable=True)
    run = ScriptedRun(card.device, make, script).play(stop=1)
    gradients, loss = run.inputs[0]
    replay = card.capture(lambda: run.step(0))
    captured_at = time.time()
    for new_gradients, new_loss in run.inputs[1:]:
        torch._foreach_copy_([*gradients, loss], [*new_gradients, new_loss])
        replay()
    actual, wanted = run.result(), expected.result()
    assert run.optimizer.last_step().step == 5
    for record in (*actual["records"], *wanted["records"]):
        del record["metrics/on host"]  # a graph freezes what the host knew
        record.pop("pymonitor/lr", None)  # so a replay, whose rate may have changed, records none
    assert_same_result(actual, wanted)
    assert run.records[-1].time > captured_at > run.records[0].time


def test_first_step_can_be_captured_and_a_halt_under_replay_is_raised_by_flush(card):
    run = ScriptedRun(card.device, optim.SGD, [BAD], policy=Policy(max_consecutive_skips=3))
    replay = card.capture(lambda: run.step(0))
    for _ in range(50):
        replay()
    with pytest.raises(TrainingDiverged, match="3 steps in a row"):
        run.optimizer.flush()
    assert len(run.records) == 50


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (optim.RMSprop, "cannot be captured in a graph, because RMSprop"),
        (functools.partial(optim.SGD, momentum=0.9), "take one step before capturing"),
        (functools.partial(optim.AdamW, capturable=True), "take one step before capturing"),
        (optim.AdamW, "AdamW was not given capturable=True"),
    ],
)
def test_step_that_a_graph_would_get_wrong_is_refused(card, make, words):
    run = ScriptedRun(card.device, make)
    launched = card.emulator and len(card.emulator.kernels)
    with pytest.raises(RuntimeError, match=words):
        card.capture(lambda: run.step(1))
    assert launched == (card.emulator and len(card.emulator.kernels))


def test_statistics_are_restored_under_graph_replay(card):
    model, _ = with_statistics(card.device, 2)
    optimizer = MonitoredOptimizer(optim.SGD(model.parameters()), model)
    optimizer.step()
    replay = card.capture(optimizer.step)
    for value in VALUES:
        forward_with(model, value)
        replay()
    assert optimizer.summary()["skipped"] == 2
    assert model[-1].running_mean.tolist() == pytest.approx([1.1] * 3)


def test_loss_observed_on_the_other_side_of_a_capture_is_refused(card):
    run = ScriptedRun(card.device, optim.SGD).play(1, 2)
    card.capture(lambda: run.optimizer.observe(run.loss))
    with pytest.raises(RuntimeError, match="exactly when"):
        run.optimizer.step()


def test_replays_after_close_are_still_recorded(card):
    run = ScriptedRun(card.device, optim.SGD).play(1, 2)
    replay = card.capture(run.optimizer.step)
    assert run.optimizer.close()
    replay()
    assert run.optimizer.flush()
    assert len(run.records) == 2


def test_adams_first_step_is_refused_again_after_its_state_is_emptied(card):
    run = ScriptedRun(card.device, functools.partial(optim.Adam, capturable=True))
    fresh = run.optimizer.state_dict()
    run.play(1, 2).optimizer.load_state_dict(fresh)
    with pytest.raises(RuntimeError, match="take one step before capturing"):
        card.capture(lambda: run.step(1))


def test_graph_captured_on_an_unclipped_step_still_clips(card):
    run = ScriptedRun(card.device, optim.SGD, [GOOD], policy=Policy(max_norm=2)).play()
    replay = card.capture(lambda: run.step(0))
    torch._foreach_mul_(run.inputs[0][0], 3)
    replay()
    norm = torch.nn.utils.get_total_norm([param.grad for param in run.params])
    assert norm.item() == pytest.approx(2)


@pytest.mark.parametrize("max_norm", [None, "auto"])
def test_sgd_follows_a_rate_on_the_device_and_reads_the_weights_when_they_are_due(card, max_norm):
    def play(device, captures):
        rate = torch.tensor(1e-3, device=device)
        make = functools.partial(optim.SGD, lr=rate, fused=True)
        run = ScriptedRun(device, make, [(2, 1.0)], policy=Policy(max_norm=max_norm))
        run.optimizer._guard.steps = 103  # as if none were due at the capture
        step = card.capture(lambda: run.step(0)) if captures else lambda: run.step(0)
        run.optimizer._guard.steps = 0
        norms = []
        for index in range(103):
            rate.fill_(1.0 if index == 102 else 1e-3)
            if index == 102:
                torch._foreach_mul_(run.inputs[0][0], 7)
            if index in (100, 101):
                run.params[0].detach().mul_(2)
            step()
            if index >= 99:
                state = json.loads(run.optimizer.state_dict()["param_groups"][0]["pymonitor"])
                norms.append(state["baseline.weight_norm"])
        return norms, run.optimizer.last_step()

    (expected, wanted), (norms, record) = play("cpu", False), play(card.device, True)
    assert norms == pytest.approx(expected)
    assert norms[0] < norms[1] == norms[2]
    assert (record.reason, record.clip_coef) == ("overshoot", pytest.approx(wanted.clip_coef))


def test_eager_steps_and_replays_take_turns(card):
    """A replay must not tell the host that the device is back where it was captured."""
    run = ScriptedRun(card.device, optim.SGD, [GOOD] * (HALT_LAG + 5)).play(stop=1)
    replay = card.capture(lambda: run.step(0))
    run.play(start=1)
    replay()
    assert run.optimizer.flush()
    assert not run.optimizer._guard.backend.is_behind()
    assert [record.step for record in run.records] == list(range(HALT_LAG + 6))


def test_flush_waits_for_a_replay_on_another_stream(card):
    run = ScriptedRun(card.device, optim.SGD).play(1, 2)
    replay = card.capture(lambda: run.step(1))
    with card.running_behind():
        replay()
        assert run.optimizer.flush()
        assert len(run.records) == 2


def test_graph_outlives_its_wrapper(card):
    run = ScriptedRun(card.device, optim.SGD).play(1, 2)
    replay, params = card.capture(run.optimizer.step), run.params
    writer = run.optimizer._monitor.recorder.writer
    del run
    gc.collect()
    assert writer.finish_close()
    del writer
    ScriptedRun(card.device).play(stop=2)  # lets go of whatever is no longer in use
    gc.collect()
    litter = [torch.full((n,), -1, device=card.device) for n in (2, 4, 64) for _ in range(50)]
    before = params[0].detach().clone()
    replay()
    assert not torch.equal(params[0], before)
    assert torch.cat(litter).eq(-1).all()


def test_graph_outlives_the_buffers_that_a_larger_step_replaced(card):
    run = ScriptedRun(card.device, optim.SGD).play(1, 2)
    replay = card.capture(run.optimizer.step)
    extra = [torch.nn.Parameter(torch.ones(1, device=card.device)) for _ in range(600)]
    run.optimizer.add_param_group({"params": extra})
    run.optimizer.step()
    assert run.optimizer.flush()
    run.optimizer.step()
    gc.collect()
    replay()
    assert run.optimizer.flush()
    assert sorted(record.step for record in run.records) == [0, 1, 2, 3]
    params, writer = run.params, run.optimizer._monitor.recorder.writer
    del run  # which kept what it had captured
    gc.collect()
    assert writer.finish_close()
    before = params[0].detach().clone()
    replay()
    assert not torch.equal(params[0], before)


def test_measurements_on_their_own_can_be_captured(card):
    values, losses = torch.zeros(4, device=card.device), LossStats(card.device)
    replay = card.capture(lambda: losses.update(grad_stats(values).total_norm))
    for value in (1, 2):
        values.fill_(value)
        replay()
    assert losses.summary()["loss_mean"] == 3

"""The device-resident step against the host's."""

import functools
import gc
import weakref

import pytest
import torch
from torch import optim

from pymonitor import Policy, TrainingDiverged
from pymonitor.backends.base import HALT_LAG
from pymonitor.guard import pending
from tests.device.script import BAD, GOOD, ScriptedRun, assert_same_result
from tests.support import assert_bit_identical, read_lines, snapshot, wait_until

SYNC_FREE = {
    "AdamW": optim.AdamW,
    "fused AdamW": functools.partial(optim.AdamW, fused=True),
    "AMSGrad": functools.partial(optim.Adam, amsgrad=True, weight_decay=0.1),
    "SGD": optim.SGD,
    "SGD with momentum": functools.partial(optim.SGD, momentum=0.9, nesterov=True),
    **({"Adagrad": optim.Adagrad} if torch.__version__ >= "2.12" else {}),
}


@pytest.mark.parametrize("make", SYNC_FREE.values(), ids=SYNC_FREE)
def test_same_verdicts_and_weights_as_the_host_with_no_read(card, make, caplog):
    expected = ScriptedRun("cpu", make).play().result()
    assert {r["action"] for r in expected["records"]} == {"apply", "clip", "skip"}
    run = ScriptedRun(card.device, make)
    assert run.optimizer.sync_free
    with card.no_reads():
        run.play()
    assert run.optimizer.sync_free
    assert_same_result(run.result(), expected)
    assert "waits" not in caplog.text


@pytest.mark.sanitized
@pytest.mark.parametrize(
    "policy",
    [Policy(on_spike="skip"), Policy(on_spike="log", max_norm=1.15), Policy(max_norm="auto")],
)
def test_other_policies(card, policy):
    expected = ScriptedRun("cpu", policy=policy).play().result()
    assert_same_result(ScriptedRun(card.device, policy=policy).play().result(), expected)


@pytest.mark.parametrize("read", ["item", "cpu", "tolist", "__bool__"])
def test_deliberate_read_springs_the_trap(card, read):
    run = ScriptedRun(card.device)
    with pytest.raises(RuntimeError, match="synchronizing"), card.no_reads():
        getattr(run.loss, read)()


@pytest.mark.emulator_only
def test_loss_that_is_not_copied_when_given_is_caught(card, monkeypatch):
    expected = ScriptedRun("cpu").play().result()
    monkeypatch.setattr(pending, "capture_loss", lambda loss: loss)
    run = ScriptedRun(card.device)
    with card.no_reads():
        run.play()
    with pytest.raises(AssertionError):
        assert_same_result(run.result(), expected)


def test_skip_is_bit_exact(card):
    run = ScriptedRun(card.device, script=[GOOD, GOOD, BAD]).play(stop=2)
    before = snapshot(run.model, run.inner)
    run.step(2)
    assert_bit_identical(snapshot(run.model, run.inner), before)


def test_last_step_waits_and_is_whole(card):
    run = ScriptedRun(card.device)
    with card.running_behind():
        record = run.play(stop=3).optimizer.last_step()
    assert (record.step, record.tokens, len(record.grad_norms)) == (2, 1, 4)
    assert record.metrics == {"on device": pytest.approx(1.98), "on host": 2}


def test_host_runs_ahead_of_a_busy_device(card):
    run = ScriptedRun(card.device).play(stop=2)
    ring = run.optimizer._guard.backend._ring
    run.optimizer.flush()
    with card.no_reads():
        run.play(2, 7)
        assert (ring.finished, ring.issued) == (2, 7)


def test_fatal_verdict_latches_and_is_raised_a_fixed_number_of_steps_later(card):
    script = [GOOD, GOOD, BAD, *[GOOD] * 40]
    run = ScriptedRun(card.device, script=script, policy=Policy(on_nonfinite="raise"))
    before = snapshot(run.play(stop=2).model, run.inner)
    with card.no_reads():
        run.play(2, 2 + HALT_LAG)
    with pytest.raises(TrainingDiverged, match=r"step 2 was skipped.*0\.weight"):
        run.step(2 + HALT_LAG)
    assert_bit_identical(snapshot(run.model, run.inner), before)
    reasons = [record["reason"] for record in run.play(-2).result()["records"]]
    assert reasons == [None, None, "nonfinite_grad", *["halted"] * HALT_LAG, None, None]


@pytest.mark.parametrize("method", ["flush", "close"])
def test_pending_halt_is_raised_at_the_end(card, method):
    run = ScriptedRun(card.device, script=[BAD, BAD], policy=Policy(max_consecutive_skips=2))
    with card.running_behind():
        run.play()
        with pytest.raises(TrainingDiverged, match="2 steps in a row"):
            getattr(run.optimizer, method)()
    assert len(run.records) == 2


def test_ring_outlives_its_optimizer_while_kernels_are_queued(card):
    run = ScriptedRun(card.device).play(stop=1)
    records, guard = run.records, run.optimizer._guard
    state = weakref.ref(guard.backend.state)
    with card.no_reads():
        run.play(1, 10)
        del run, guard
        gc.collect()
        assert state() is not None
    card.catch_up()
    wait_until(lambda: len(records) == 10)


def test_ring_that_grows_while_the_device_is_behind_loses_nothing(card):
    run = ScriptedRun(card.device)
    extra = [torch.nn.Parameter(torch.ones(1, device=card.device)) for _ in range(600)]
    with card.no_reads():
        run.play(stop=3)
        run.optimizer.add_param_group({"params": extra})
        run.play(3, 6)
    assert [record["step"] for record in run.result()["records"]] == list(range(6))


def test_state_is_created_and_moved_to_the_device_with_no_read(card):
    run = ScriptedRun(card.device).play(1, 2)
    for state in run.inner.state.values():
        state["step"] = state["step"].cpu()
    with card.no_reads():
        run.play(2, 4)
    assert [state["step"].item() for state in run.inner.state.values()] == [3] * 4


def test_leftovers_on_the_device_are_read_by_the_closing_thread(card, tmp_path):
    """The emulator fails any test in which another thread makes a CUDA call."""
    run = ScriptedRun(card.device, log_dir=tmp_path).play(stop=2)
    run.optimizer.log({"leftover": run.loss})
    assert run.optimizer.close()
    lines = read_lines(tmp_path)
    assert lines[-1]["metrics"] == {"leftover": -1}
    assert lines[1]["device_memory"] > 0


def test_allocator_that_keeps_no_statistics_costs_only_that_figure(card, monkeypatch, tmp_path):
    def refuse(device):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")

    monkeypatch.setattr(torch.cuda, "memory_allocated", refuse)
    run = ScriptedRun(card.device, log_dir=tmp_path).play(stop=2)
    assert run.optimizer.close()
    assert run.optimizer.sync_free
    assert ["device_memory" in line for line in read_lines(tmp_path)[1:]] == [False, False]


def test_several_rates_on_the_device_reach_the_rule(card):
    def play(device):
        def make(params):
            rates = (torch.tensor(3.0, device=device), torch.tensor(1.0, device=device), 2.0, 4.0)
            return optim.SGD([{"params": [p], "lr": r} for p, r in zip(params, rates, strict=True)])

        return ScriptedRun(device, make, [(20, 1.0)])

    run = play(card.device)
    with card.no_reads():
        run.play()
    record = run.optimizer.last_step()
    assert record.reason == "overshoot"
    assert record.clip_coef == pytest.approx(play("cpu").play().optimizer.last_step().clip_coef)

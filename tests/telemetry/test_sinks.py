import math
import threading
import time

import pytest
import torch
from torch import nn

from pymonitor import MonitoredOptimizer, Policy
from pymonitor.telemetry import output_queue, writer
from tests.support import Run, read_steps, wait_until


def test_sink_gets_every_record_in_order_off_the_training_thread():
    seen = []
    run = Run(sinks=[lambda record: seen.append((record.step, threading.get_ident()))]).settle(50)
    wait_until(lambda: len(seen) == 50)
    assert [step for step, _ in seen] == list(range(50))
    assert threading.get_ident() not in {thread for _, thread in seen}
    assert run.optimizer.summary()["dropped"] == 0


@pytest.mark.parametrize("error", [ValueError("no network"), SystemExit("no network")])
def test_sink_that_raises_warns_once_and_harms_nothing_else(tmp_path, caplog, error):
    delivered = []

    def flaky(record):
        if record.step % 2:
            raise error
        delivered.append(record.step)

    run = Run(log_dir=tmp_path, sinks=[flaky]).settle(20)
    assert run.optimizer.close()
    assert delivered == list(range(0, 20, 2))
    assert run.optimizer.summary()["dropped"] == 10
    assert len(read_steps(tmp_path)) == 20
    (message,) = caplog.messages
    assert "flaky" in message
    assert "no network" in message


def test_full_queue_drops_ordinary_records_first_and_counts_them(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(output_queue, "CAPACITY", 1000)
    gate, delivered = threading.Event(), []
    run = Run(log_dir=tmp_path, sinks=[lambda record: gate.wait() and delivered.append(record)])
    for step in range(600):
        run.step(math.nan if step % 50 == 49 else 1)
        if step % 50 == 0:
            assert not run.optimizer.flush(timeout=0.01)
            wait_until(lambda step=step: len(read_steps(tmp_path)) == step + 1)
    gate.set()
    assert run.optimizer.close()
    assert [r.step for r in delivered if r.action == "skip"] == list(range(49, 600, 50))
    assert 0 < run.optimizer.summary()["dropped"] == 600 - len(delivered)
    assert len(read_steps(tmp_path)) == 600
    assert sum("cannot keep up" in message for message in caplog.messages) == 1


def test_sink_that_never_returns_does_not_hold_up_close(tmp_path, caplog):
    gate = threading.Event()
    run = Run(log_dir=tmp_path, sinks=[lambda record: gate.wait()]).settle(10)
    wait_until(lambda: len(read_steps(tmp_path)) == 10)
    assert not run.optimizer.close(timeout=0.3)
    gate.set()
    assert run.optimizer.summary()["dropped"] == 10
    assert "missed 10 records" in caplog.text


def test_steps_that_outrun_the_timer_lose_nothing_while_the_ring_grows(monkeypatch):
    monkeypatch.setattr(writer, "_SECONDS_BETWEEN_DRAINS", 1000)
    params, counts = [nn.Parameter(torch.ones(1)) for _ in range(900)], []
    for param in params:
        param.grad = torch.full((1,), math.nan)
    optimizer = MonitoredOptimizer(
        torch.optim.SGD(params[:300]),
        policy=Policy(max_consecutive_skips=None),
        sinks=[lambda record: counts.append(len(record.nonfinite))],
    )
    for step in range(600):
        if step == 300:
            optimizer.add_param_group({"params": params[300:]})
        optimizer.step()
    assert optimizer.close()
    assert counts == [300] * 300 + [900] * 300


def test_close_waits_for_a_slow_sink_that_makes_progress_and_not_for_a_hung_one():
    gate, seen = threading.Event(), []
    sinks = [lambda record: gate.wait(), lambda record: seen.append(time.sleep(0.03))]
    run = Run(sinks=sinks).settle(60)
    assert not run.optimizer.close(timeout=0.6)
    gate.set()
    assert len(seen) == run.optimizer.summary()["dropped"] == 60


def test_sink_that_fails_slowly_makes_no_progress():
    calls = []

    def unreachable(record):
        calls.append(time.sleep(0.05))
        raise ConnectionError

    run = Run(sinks=[unreachable]).settle(200)
    assert not run.optimizer.close(timeout=0.3)
    assert len(calls) < 100


def test_long_wait_is_explained_once(monkeypatch, caplog):
    monkeypatch.setattr(output_queue, "DEFAULT_TIMEOUT", 0.1)
    assert Run(sinks=[lambda record: time.sleep(0.02)]).settle(40).optimizer.close()
    assert caplog.text.count("more records. Ctrl-C gives up.") == 1

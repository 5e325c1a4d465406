"""Trouble with the disk or a sink never reaches training."""

import json
import logging
import math
import shutil
import threading
import time

import pytest

from pymonitor.telemetry import output_queue
from tests.support import Run, assert_bit_identical, read_events, read_steps, run_python, wait_until


def test_full_disk_warns_once_counts_what_is_lost_and_recovers(tmp_path):
    """A limit on file sizes makes real writes fall short and then fail, as a full disk does."""
    source = """
        import resource, sys
        from tests.support import Run, assert_bit_identical
        run = Run(log_dir=sys.argv[1], sinks=[(records := []).append]).settle(10)
        run.optimizer.flush()
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, unlimited[1]))
        for _ in range(3):
            assert run.settle(30).optimizer.flush()
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
        assert run.settle(10).optimizer.close()
        assert_bit_identical(run.snapshot(), Run().settle(110).snapshot())
        print(len(records), run.optimizer.summary()["dropped"])
    """
    result = run_python(source, tmp_path)
    delivered, dropped = map(int, result.stdout.split())
    assert result.stderr.count("could not write") == 1
    lines = (tmp_path / "steps.jsonl").read_text().splitlines()[1:]
    written = [json.loads(line)["step"] for line in lines if line.endswith("}")]
    assert written[:10] + written[-10:] == [*range(10), *range(100, 110)]
    assert delivered == 110
    assert dropped >= 110 - len(written) > 0
    assert read_events(tmp_path)["pymonitor/loss"][-1][0] == 109


def test_deleted_folder_is_made_again(tmp_path, caplog):
    run = Run(log_dir=tmp_path / "run").settle(5)
    run.optimizer.flush()
    shutil.rmtree(tmp_path / "run")
    assert run.settle(5).optimizer.close()
    assert [line["step"] for line in read_steps(tmp_path / "run")] == [5, 6, 7, 8, 9]
    assert len(read_events(tmp_path / "run")["pymonitor/loss"]) == 5
    assert ["was deleted" in message for message in caplog.messages] == [True]
    assert_bit_identical(run.snapshot(), Run().settle(10).snapshot())


def test_sink_that_takes_a_second_a_record_holds_up_nothing_else(tmp_path):
    seen = []
    run = Run(log_dir=tmp_path, sinks=[lambda record: seen.append(time.sleep(1))]).settle(300)
    assert [finding.code for finding in run.optimizer.findings()] == ["already_clipped"]
    assert len(seen) < 100
    assert not run.optimizer.close(timeout=1)
    assert len(read_steps(tmp_path)) == 300
    assert run.optimizer.summary()["dropped"] >= 300 - len(seen)
    assert_bit_identical(run.snapshot(), Run().settle(300).snapshot())


@pytest.mark.slow
def test_sink_that_never_returns_does_not_hold_up_exit(tmp_path):
    source = """
        import sys, threading
        from tests.support import Run
        run = Run(log_dir=sys.argv[1], sinks=[lambda record: threading.Event().wait()]).settle(10)
    """
    assert "missed 10 records" in run_python(source, tmp_path).stderr
    assert len(read_steps(tmp_path)) == 10


def test_log_handler_that_hangs_does_not_stop_the_files(tmp_path, monkeypatch):
    monkeypatch.setattr(output_queue, "CAPACITY", 1000)
    gate = threading.Event()
    monkeypatch.setattr(logging.getLogger("pymonitor"), "handle", lambda record: gate.wait())
    run = Run(log_dir=tmp_path)
    try:
        run.step(math.nan)
        for steps in range(51, 400, 50):
            run.settle(50).optimizer.flush(timeout=0.01)
            wait_until(lambda steps=steps: len(read_steps(tmp_path)) == steps)
    finally:
        gate.set()

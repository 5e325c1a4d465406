"""Exit, kill, fork and garbage collection."""

import gc
import json
import subprocess
import threading
from pathlib import Path

import pytest

from tests.support import (
    ROOT,
    Run,
    python_command,
    read_events,
    read_lines,
    read_steps,
    run_python,
    wait_until,
)

TEN_STEPS = """
import os, signal, sys, time
from tests.support import Run
run = Run(log_dir=sys.argv[1]).settle(9)
run.step(poison=float("nan"))
run.optimizer.log({"last": 1})
"""


@pytest.mark.parametrize(
    "ending",
    ["pass", "del run", "1 / 0", "os.kill(os.getpid(), signal.SIGINT); time.sleep(60)"],
    ids=["normal", "dropped", "exception", "Ctrl-C"],
)
@pytest.mark.slow
def test_exit_without_close_loses_nothing(tmp_path, ending):
    result = run_python(TEN_STEPS + ending, tmp_path, check=False)
    assert len(read_steps(tmp_path)) == len(read_events(tmp_path)["pymonitor/loss"]) == 10
    assert read_lines(tmp_path)[-1]["metrics"] == {"last": 1}
    assert "pymonitor skipped step 9" in result.stderr


def test_killed_run_is_readable_and_its_folder_can_be_used_again(tmp_path):
    source = TEN_STEPS + "time.sleep(2); print(flush=True)\nwhile True: run.step()"
    with subprocess.Popen(
        python_command(source, tmp_path), cwd=ROOT, stdout=subprocess.PIPE
    ) as job:
        job.stdout.readline()
        job.kill()
    assert len(read_events(tmp_path)["pymonitor/loss"]) >= 10
    Run(log_dir=tmp_path).settle(1).optimizer.close()
    lines = (tmp_path / "earlier-1/steps.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines[1:11]] == list(range(10))
    assert [line["step"] for line in read_steps(tmp_path)] == [0]


@pytest.mark.slow
def test_forked_workers_neither_write_nor_hold_the_folder(tmp_path):
    source = """
        import sys, torch
        from tests.support import Run
        run = Run(log_dir=sys.argv[1]).settle(5)
        loader = torch.utils.data.DataLoader(
            range(5), num_workers=2, persistent_workers=True, multiprocessing_context="fork"
        )
        for _ in loader:
            run.step()
        run.optimizer.close()
        Run(log_dir=sys.argv[1]).settle(1)
    """
    run_python(source, tmp_path)
    steps = read_steps(tmp_path / "earlier-1") + read_steps(tmp_path)
    assert [line["step"] for line in steps] == [*range(10), 0]


@pytest.mark.slow
def test_multiprocessing_child_loses_nothing(tmp_path):
    source = """
        import multiprocessing, sys
        from tests.support import Run
        kept = []
        train = lambda: kept.append(Run(log_dir=sys.argv[1]).settle(10))
        multiprocessing.get_context("fork").Process(target=train).start()
    """
    run_python(source, tmp_path)
    assert len(read_steps(tmp_path)) == 10


def test_dropped_optimizer_frees_its_folder_for_the_next(tmp_path):
    for _ in range(3):
        Run(log_dir=tmp_path).settle(2)
    folders = tmp_path / "earlier-1", tmp_path / "earlier-2", tmp_path
    wait_until(lambda: [len(read_steps(folder)) for folder in folders] == [2, 2, 2])
    assert not (tmp_path / "1").exists()


@pytest.mark.parametrize("count", [50, pytest.param(1000, marks=pytest.mark.slow)])
def test_dropped_optimizers_leave_no_threads_or_files(tmp_path, count):
    def resources():
        return threading.active_count(), len(list(Path("/dev/fd").iterdir()))

    gc.collect()
    threads, files = resources()
    for index in range(count):
        Run(log_dir=tmp_path / str(index % 7), sinks=[id]).step()
    wait_until(lambda: resources()[0] <= threads and resources()[1] <= files)


@pytest.mark.slow
def test_forked_child_frees_no_batch():
    source = """
        import os, torch, weakref, pymonitor
        from tests.support import Run
        run = Run()
        (reference,) = map(weakref.ref, pymonitor.track(map(torch.ones, [3]), run.optimizer))
        if not os.fork():
            os._exit(reference() is None)
        assert os.wait()[1] == 0
    """
    run_python(source)

"""How a run stands, and what is said of one that was cut short."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from pymonitor import diagnose, track
from pymonitor.diagnosis.names import Keys
from pymonitor.formats import endings
from pymonitor.formats.endings import End
from pymonitor.report import page, text
from pymonitor.report.diagnose import make_report
from tests.run.programs import loss_on, make_loader, watch
from tests.support import ROOT, Run, codes, only, run_python, wait_until


def reported(folder):
    return json.loads(text.as_json(make_report(folder, Keys())))


def test_run_is_running_until_it_is_closed_and_again_when_it_steps(tmp_path):
    run = Run(log_dir=tmp_path)
    for _ in range(2):
        run.settle(6).optimizer.flush()
        assert (live := reported(tmp_path))["state"] == "running"
        assert "still running, and its last step was" in live["verdict"]["text"]
        run.optimizer.close()
        assert reported(tmp_path)["state"] == "finished"


ENDINGS = [
    (type("TrialPruned", (Exception,), {})(), "finished", False),
    (Exception(), "crashed", True),
    (KeyError("secret"), "crashed", True),
    (SystemExit(3), "crashed", True),
    (SystemExit(0), "finished", False),
    (StopIteration(), "finished", False),
    (KeyboardInterrupt(), "killed", False),
]


@pytest.mark.parametrize(("error", "state", "is_fault"), ENDINGS, ids=lambda each: repr(each)[:20])
def test_block_that_ends_by_an_exception(tmp_path, error, state, is_fault):
    with contextlib.suppress(type(error)), (run := Run(log_dir=tmp_path)).optimizer:
        run.settle(6)
        raise error
    report = reported(tmp_path)
    assert (report["state"], report["verdict"]["status"] == "failed") == (state, is_fault)
    assert "secret" not in page.render({"run": make_report(tmp_path, Keys())})


def test_resume_leaves_the_crash_behind(tmp_path):
    with contextlib.suppress(KeyError), (first := Run(log_dir=tmp_path)).optimizer:
        first.settle(6)
        raise KeyError
    with (second := Run(log_dir=tmp_path)).optimizer:
        second.model.load_state_dict(first.model.state_dict())
        second.optimizer.load_state_dict(first.optimizer.state_dict())
        second.settle(6)
    assert (reported(tmp_path)["state"], codes(diagnose(tmp_path))) == ("finished", [])
    assert "1 earlier attempt at this run ended with KeyError." in text.describe(
        make_report(tmp_path, Keys())
    )


def test_crash_before_the_first_step_is_not_reported_as_the_earlier_run(tmp_path):
    Run(log_dir=tmp_path).settle(6).optimizer.close()
    with contextlib.suppress(KeyError), Run(log_dir=tmp_path).optimizer:
        raise KeyError
    assert only(diagnose(tmp_path), "crashed").step == 0
    assert reported(tmp_path / "earlier-1")["state"] == "finished"


class BrokenSample(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.ones(4), torch.ones(1) * [1][index == 22]


BROKEN_LINE = BrokenSample.__getitem__.__code__.co_firstlineno + 1


@pytest.mark.parametrize(
    ("workers", "indices"), [(0, [22]), pytest.param(1, [20, 21, 22, 23], marks=pytest.mark.slow)]
)
def test_sample_that_the_loader_raised_on_is_named(tmp_path, workers, indices):
    with contextlib.suppress(IndexError), (run := Run(log_dir=tmp_path)).optimizer:
        loader = DataLoader(BrokenSample(), 4, num_workers=workers)
        for _ in track(loader, run.optimizer, progress=False):
            run.step()
    evidence = only(diagnose(tmp_path), "crashed").evidence
    assert [evidence[key] for key in ("file", "line", "indices")] == [
        __file__,
        BROKEN_LINE,
        indices,
    ]


@pytest.mark.parametrize(("at", "indices"), [(0, [0, 1, 2, 3]), (3, [12, 13, 14, 15]), (10, None)])
def test_batch_in_hand_under_run(tmp_path, at, indices):
    def program():
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step, batch in enumerate(make_loader()):
            loss = [loss_on(model, batch)][step == at]
            loss.backward()
            optimizer.step()
        raise IndexError

    finding = only(watch(program, tmp_path).findings(), "crashed")
    assert (finding.step, finding.evidence.get("indices")) == (at, indices)


@pytest.mark.parametrize("steps", [0, 2])
def test_crash_of_a_trial_is_not_charged_to_the_earlier_ones(tmp_path, steps):
    def program():
        kept = []
        for count in (3, steps):
            kept.append(optimizer := torch.optim.SGD((model := nn.Linear(4, 1)).parameters(), 0.01))
            for _ in range(count):
                model(torch.ones(4)).sum().backward()
                optimizer.step()
        raise IndexError

    run = watch(program, tmp_path)
    assert (codes(run.findings()), only(run.findings("optimizer1"), "crashed").step) == ([], steps)


def test_lost_connection_of_a_single_process_is_not_put_down_to_a_rank(tmp_path):
    assert "rank" not in only(diagnose(rewritten(tmp_path, [LOST])), "crashed").message


@pytest.mark.slow
def test_worker_that_its_pool_ends_has_finished(tmp_path):
    source = """
        import multiprocessing, sys, time
        from tests.support import Run
        kept = []
        def trial(folder):
            kept.append(Run(log_dir=folder).settle(6))
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(trial, sys.argv[1:])
            time.sleep(0.5)
    """
    run_python(source, tmp_path)
    assert reported(tmp_path)["state"] == "finished"


def rewritten(folder, ends=(), **changes):
    """A run with another start, and these ends."""
    Run(log_dir=folder).settle(6).optimizer.close()
    start = replace(endings.load(folder).attempts[0].start, **changes)
    (folder / endings.NAME).unlink()
    for event in (start, *ends):
        endings.append(folder, event)
    return folder


@pytest.mark.parametrize(("age", "state"), [(60, "running"), (600, "killed")])
def test_run_on_another_machine_is_known_by_its_heartbeat(tmp_path, age, state):
    rewritten(tmp_path, machine="another")
    os.utime(tmp_path / endings.NAME, (time.time() - age,) * 2)
    assert reported(tmp_path)["state"] == state


def test_heartbeat_goes_on_between_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(endings, "HEARTBEAT_SECONDS", 0.02)
    with Run(log_dir=tmp_path).settle(1).optimizer:
        os.utime(tmp_path / endings.NAME, (0, 0))
        wait_until(lambda: endings.load(tmp_path).renewed > 0)


def test_later_process_with_the_same_id_is_not_the_run(tmp_path):
    assert reported(rewritten(tmp_path, time=1.0))["state"] == "killed"


LOST = End(1.0, "exception", exception="RuntimeError", text="Connection closed by peer")
RANKS = {
    "the cause is written last": ([LOST, End(2.0, "exception", rank=2, exception="KeyError")], [2]),
    "one was killed": ([LOST, End(1.0, "terminated", rank=2)], [1]),
}


@pytest.mark.parametrize(("ends", "ranks"), RANKS.values(), ids=RANKS)
def test_rank_that_failed_first_is_named(tmp_path, ends, ranks):
    assert only(diagnose(rewritten(tmp_path, ends, ranks=3)), "crashed").evidence["ranks"] == ranks


def test_line_of_a_rank_that_only_lost_contact_is_not_blamed(tmp_path):
    lost = dataclasses.replace(LOST, file="train.py", line=17)
    verdict = reported(rewritten(tmp_path, [lost], ranks=2))["verdict"]
    assert "a rank was lost" in verdict["text"]
    assert "17" not in verdict["next"]


@pytest.mark.parametrize(
    "line", ["[]", '{"event":"end","how":"exception","indices":[{}],"line":"x"}', "{"]
)
def test_damaged_line_does_not_stop_the_report(tmp_path, line):
    Run(log_dir=tmp_path).settle(6).optimizer.close()
    with (tmp_path / endings.NAME).open("a") as file:
        file.write(line)
    assert reported(tmp_path)["state"] == ("crashed" if "how" in line else "finished")


PROGRAM = """
import os, signal, sys, time, torch
def train(rank=0):
    model = torch.nn.Linear(4, 1)
    if "ranks" in sys.argv:
        torch.distributed.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    if "wrapped" in sys.argv:
        from pymonitor import MonitoredOptimizer
        optimizer = MonitoredOptimizer(optimizer, model, log_dir="out")
    for step in range(20):
        if step == 12 and rank == ("ranks" in sys.argv):
            time.sleep(0.5)
            eval(sys.argv[1])
        model(torch.ones(4)).square().sum().backward()
        optimizer.step()
if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2) if "ranks" in sys.argv else train()
"""  # noqa: E501
PROCESSES = {
    "exception": ("1 / 0", "crashed", {"exception": "ZeroDivisionError", "line": 15}),
    "SIGTERM": (
        "os.kill(os.getpid(), 15), time.sleep(9)",
        "killed",
        {"signal": "SIGTERM", "line": 15},
    ),
    "SIGKILL": (f"os.kill(os.getpid(), {signal.SIGKILL:d})", "killed", {"exception": None}),
    "ranks": ("1 / 0", "crashed", {"exception": "ZeroDivisionError", "ranks": [1]}),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wrapped", "run"])
@pytest.mark.parametrize("case", PROCESSES)
def test_ending_of_a_real_process(tmp_path, way, case):
    fault, state, evidence = PROCESSES[case]
    (tmp_path / "train.py").write_text(PROGRAM)
    watching = ["-m", "pymonitor", "run", "--log-dir", "out"] if way == "run" else []
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *watching, "train.py", fault, way, case]
    assert subprocess.run(command, cwd=tmp_path, env=environment, check=False).returncode
    assert reported(tmp_path / "out")["state"] == state
    finding = only(diagnose(tmp_path / "out"), "crashed")
    assert (finding.step, {key: finding.evidence[key] for key in evidence}) == (12, evidence)


def test_loss_with_no_graph_is_explained(tmp_path):
    with contextlib.suppress(RuntimeError), (run := Run(log_dir=tmp_path)).optimizer:
        run.settle(2)
        torch.ones(()).backward()
    assert "They may all be frozen" in only(diagnose(tmp_path), "crashed").message


def test_programs_line_is_named_though_a_library_ends_the_block(tmp_path):
    library = {}
    source = "def train(optimizer):\n    with optimizer:\n        raise KeyError"
    exec(compile(source, pytest.__file__, "exec"), library)
    with contextlib.suppress(KeyError):
        library["train"](Run(log_dir=tmp_path).settle(2).optimizer)
    assert only(diagnose(tmp_path), "crashed").evidence["file"] == __file__

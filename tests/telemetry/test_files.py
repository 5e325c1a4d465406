import copy
import json
import math
import os
import shutil
import sys
import threading
import time

import pytest
import torch

from pymonitor import diagnose, track
from pymonitor.cli import main
from tests.support import Run, codes, read_events, read_lines, read_steps


def test_both_files_get_every_step(tmp_path):
    run = Run(log_dir=tmp_path)
    for step in range(250):
        run.step(norm=2, loss=step / 1000 + 1)
    assert run.optimizer.flush()
    identity = json.loads(run.optimizer.state_dict()["param_groups"][0]["pymonitor"])["run"]
    made_at = pytest.approx(time.time(), abs=120)
    header = {"format": "pymonitor.steps", "version": 1, "run": identity, "time": made_at}
    assert read_lines(tmp_path)[0] == header
    assert len(read_lines(tmp_path)) == 251
    losses = [(step, pytest.approx(step / 1000 + 1)) for step in range(250)]
    assert [(line["step"], line["loss"]) for line in read_steps(tmp_path)] == losses
    events = read_events(tmp_path)
    assert events["pymonitor/loss"] == losses
    assert events["pymonitor/grad_norm"] == [(step, pytest.approx(2)) for step in range(250)]


def test_norms_are_logged_at_an_interval_and_at_every_skip_or_spike(tmp_path):
    run = Run(log_dir=tmp_path)
    for step in range(120):
        run.step({40: math.nan, 50: 1e4}.get(step, 1))
    run.optimizer.close()
    with_norms = [line for line in read_steps(tmp_path) if "param_norms" in line]
    assert [line["step"] for line in with_norms] == [0, 40, 50, 100]
    assert list(with_norms[0]["param_norms"]) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert [step for step, _ in read_events(tmp_path)["grad_norm/2.bias"]] == [0, 40, 50, 100]


def test_nonfinite_and_missing_values_stay_distinct(tmp_path):
    run = Run(log_dir=tmp_path)
    for loss in (math.nan, math.inf, -math.inf, None, 1e300):
        run.step(loss=loss)
    run.optimizer.close()
    losses = [line["loss"] for line in read_steps(tmp_path)]
    assert losses == ["NaN", "Infinity", "-Infinity", None, 1e300]
    assert (
        str(read_events(tmp_path)["pymonitor/loss"]) == "[(0, nan), (1, inf), (2, -inf), (4, inf)]"
    )


def test_awkward_names_stay_text(tmp_path):
    names = ['"quoted"\n{"step": 9}', "损失", "\udc80", "step"]
    run = Run(log_dir=tmp_path)
    run.optimizer.log(dict.fromkeys(names, 1))
    run.step()
    run.optimizer.close()
    assert [list(line["metrics"]) for line in read_steps(tmp_path)] == [names]
    assert read_events(tmp_path)["metrics/损失"] == [(0, 1)]


def test_leftover_metrics_are_written_at_close(tmp_path):
    with (run := Run(log_dir=tmp_path).settle(3)).optimizer:
        run.optimizer.log({"test_loss": 0.5})
    assert read_lines(tmp_path)[-1] == {
        "event": "metrics",
        "before_step": 3,
        "metrics": {"test_loss": 0.5},
    }
    assert read_events(tmp_path)["metrics/test_loss"] == [(3, 0.5)]


def test_resumed_run_appends_after_a_marker_and_a_torn_line(tmp_path):
    first = Run(log_dir=tmp_path).settle(2)
    state = copy.deepcopy(first.optimizer.state_dict())
    first.settle(3).optimizer.close()
    with (tmp_path / "steps.jsonl").open("a") as file:
        file.write('{"step":5,"act')
    before = (tmp_path / "steps.jsonl").read_text()
    run = Run(log_dir=tmp_path)
    run.optimizer.load_state_dict(state)
    run.step(loss=7.0)
    run.optimizer.close()
    after = (tmp_path / "steps.jsonl").read_text()
    assert after.startswith(before + '\n{"event":"resume","from_step":2}\n{"step":2,')
    assert read_events(tmp_path)["pymonitor/loss"] == [(0, 1), (1, 1), (2, 7)]


def test_fresh_run_sets_the_earlier_ones_aside_whole(tmp_path, capsys):
    (programs_own := tmp_path / "events.out.tfevents.1700000000.host.123.0").touch()
    for steps, loss in ((3, math.nan), (2, 2.0), (1, 3.0)):
        with (run := Run(log_dir=tmp_path)).optimizer:
            for _ in track([torch.ones(2)] * steps, run.optimizer, save_incidents=True):
                run.step(loss=loss)
    first, second = tmp_path / "earlier-1", tmp_path / "earlier-2"
    assert [len(read_lines(folder)) for folder in (first, second, tmp_path)] == [4, 3, 2]
    assert read_events(second)["pymonitor/loss"] == [(0, 2), (1, 2)]
    assert read_events(tmp_path)["pymonitor/loss"] == [(0, 3)]
    assert {path.parent.parent for path in tmp_path.rglob("step-*.pt")} == {first}
    assert [path.parent for path in tmp_path.rglob("findings.json")] == [first]
    assert ("nonfinite" in codes(diagnose(first)), diagnose(tmp_path)) == (True, [])
    assert programs_own.exists()
    main(["report", str(tmp_path)])
    said = " ".join(capsys.readouterr().out.split())
    assert "the latest of 3 pymonitor runs" in said
    assert "earlier-1 to earlier-2" in said.replace("- ", "-")


def test_wrapper_that_never_steps_moves_nothing(tmp_path):
    Run(log_dir=tmp_path).settle(2).optimizer.close()
    Run(log_dir=tmp_path).optimizer.close()
    assert len(read_steps(tmp_path)) == 2


def test_step_after_close_opens_the_files_again_and_is_no_resume(tmp_path):
    run = Run(log_dir=tmp_path).settle(2)
    assert run.optimizer.close()
    assert run.optimizer.close()
    run.settle(2).optimizer.close()
    assert [line["step"] for line in read_lines(tmp_path)[1:]] == [0, 1, 2, 3]
    assert len(read_events(tmp_path)["pymonitor/loss"]) == 4


def test_step_after_close_goes_on_when_the_folder_cannot_be_opened(tmp_path, caplog):
    records = []
    run = Run(log_dir=tmp_path / "run", sinks=[records.append]).settle(1)
    run.optimizer.close()
    shutil.rmtree(tmp_path / "run")
    (tmp_path / "run").touch()
    for _ in range(2):
        run.settle(1).optimizer.close()
    assert [record.action for record in records] == ["apply"] * 3
    assert caplog.text.count("cannot write to log_dir") == 1


def test_second_live_writer_gets_a_numbered_subfolder(tmp_path, caplog, capsys):
    first, second = Run(log_dir=tmp_path), Run(log_dir=tmp_path)
    first.settle(2)
    second.settle(2).optimizer.close()
    first.optimizer.close()
    second.settle(1).optimizer.close()  # in its own folder, though the other is free by now
    assert (len(read_steps(tmp_path)), len(read_steps(tmp_path / "1"))) == (2, 3)
    assert f"this one writes to {tmp_path / '1'}" in caplog.text
    main(["report", str(tmp_path)])
    said = " ".join(capsys.readouterr().out.split())
    assert "(this is subfolder 1, and for the earlier, see steps.jsonl). 3 points" in said


def test_name_is_a_subfolder_and_a_change_of_directory_does_not_move_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = Run(log_dir="runs", name="critic")
    monkeypatch.chdir("runs")
    run.settle(1).optimizer.close()
    assert len(read_events(tmp_path / "runs/critic")["pymonitor/loss"]) == 1


def test_nothing_is_written_without_a_log_dir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Run(name="critic").settle(2).optimizer.close()
    assert list(tmp_path.iterdir()) == []


def test_unwritable_log_dir_fails_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"cannot write to log_dir .*file/run"):
        Run(log_dir=tmp_path / "file/run")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"step": 0}\n', "not written by pymonitor"),
        ('{"format":"pymonitor.steps","version":2}\n', "from a newer release"),
    ],
)
def test_file_that_is_not_ours_is_left_alone(tmp_path, content, words):
    (tmp_path / "steps.jsonl").write_text(content)
    with pytest.raises(FileExistsError, match=words):
        Run(log_dir=tmp_path)
    assert (tmp_path / "steps.jsonl").read_text() == content


def test_training_thread_does_no_io(tmp_path):
    run, calls = Run(log_dir=tmp_path).settle(1), set()

    def note_io(frame, event, function):
        if event == "c_call" and function.__name__ in ("write", "open", "flush", "fstat", "mkdir"):
            calls.add(function.__name__)

    sys.setprofile(note_io)
    try:
        for step in range(120):
            run.step(math.nan if step % 10 == 0 else 1)
        during_steps = set(calls)
        os.write(sys.__stdout__.fileno(), b"")
    finally:
        sys.setprofile(threading.getprofile())
    assert (during_steps, calls) == (set(), {"write"})

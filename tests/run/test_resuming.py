"""`pymonitor run` on a program that resumes, and on a folder that has been used."""

import copy
import functools
import io
import math
import pickle
import time

import pytest
import torch
from torch import nn

from pymonitor import TrainingDiverged
from pymonitor.cli import main
from pymonitor.diagnosis.names import Keys
from pymonitor.outputs.steps_file import StepsFile
from pymonitor.report.diagnose import make_report
from tests.run.programs import nan_data, plain, seeded, watch, watch_unchanged
from tests.support import only, read_steps


def train(steps, saved=None, make=torch.optim.Adam, nan_at=(), scale=1):
    model = nn.Linear(4, 1)
    optimizer = make(model.parameters())
    if saved:
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(copy.deepcopy(saved[1]))
    for step in steps:
        optimizer.zero_grad()
        model(
            torch.randn(8, 4) * (math.nan if step in nan_at else scale)
        ).square().mean().backward()
        optimizer.step()
    torch.save({"optimizers": [optimizer.state_dict()]}, io.BytesIO())
    return model.state_dict(), optimizer.state_dict()


@pytest.mark.parametrize("nan_at", [30, 36])
def test_steps_are_numbered_by_the_optimizers_counters(tmp_path, nan_at):
    saved = train(range(30))
    run = watch_unchanged(lambda: train(range(30, 50), saved, nan_at=[nan_at]), tmp_path)
    assert run.column("step") == list(range(30, 50))
    assert {only(run.findings(), code).step for code in ("dead_run", "nonfinite")} == {nan_at}


def test_optimizer_out_of_a_pickle_is_numbered_too(tmp_path):
    saved = pickle.dumps(seeded(plain))

    def program():
        loaded = pickle.loads(saved)
        loaded["model"](torch.randn(4, 4)).sum().backward()
        loaded["optimizer"].step()

    assert watch(program, tmp_path).column("step") == [10]


def test_guard_that_gives_up_names_the_programs_step(tmp_path):
    saved = train(range(30))
    with pytest.raises(TrainingDiverged, match="from step 32") as caught:
        watch(lambda: train(range(30, 140), saved, nan_at=range(32, 140)), tmp_path, guards=True)
    assert caught.value.step == 32


@pytest.mark.parametrize("make", [torch.optim.Adam, functools.partial(torch.optim.SGD, lr=0.01)])
def test_resume_continues_the_run_that_saved_the_state(tmp_path, make):
    """Adam's counters leave out the skipped step, and SGD has none."""
    saved = watch(lambda: train(range(10), None, make, nan_at=[4]), tmp_path, guards=True).result
    watch(lambda: train(range(20), None, make, scale=2), tmp_path)
    run = watch(lambda: train(range(10, 15), saved, make), tmp_path, guards=True)
    assert run.column("step") == list(range(15))
    assert len(run.steps("earlier-2")) == 20
    assert "steps 0 to 14" in run.said


def test_resume_with_no_log_dir_finds_its_step_in_the_earlier_folder(tmp_path):
    make = functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9)
    saved = watch(lambda: train(range(10), None, make), tmp_path / "a").result
    watch(lambda: train(range(20), None, make), tmp_path / "b")
    resume = functools.partial(train, range(10, 13), saved, make)
    run = watch(resume, tmp_path / "c", is_named_by_clock=True)
    assert run.column("step") == [10, 11, 12]
    assert "cannot tell how many steps" not in run.said
    assert "has taken, so it counts from 0" in watch(resume, tmp_path / "d").said


def test_scheduled_measurements_are_known_after_a_resume(tmp_path):
    saved = train(range(37))
    run = watch(lambda: train(range(37, 260), saved), tmp_path)
    curve = make_report(run.folder, Keys()).curve
    steps = curve.by_layer("param_norms").steps
    assert [step for step in steps if curve.is_scheduled(step)] == [37, 137, 237]


def test_save_can_still_be_sent_to_another_process(tmp_path):
    assert watch(lambda: pickle.loads(pickle.dumps(torch.save)) is torch.save, tmp_path).result


def test_state_that_no_run_in_the_folder_saved_joins_none(tmp_path):
    saved = train(range(10), scale=3)
    watch(lambda: train(range(10)), tmp_path)
    run = watch(lambda: train(range(10, 15), saved), tmp_path)
    assert (run.column("step"), len(run.steps("earlier-1"))) == ([10, 11, 12, 13, 14], 10)


def test_earlier_programs_other_optimizer_does_not_fail_this_one(tmp_path):
    watch(lambda: [plain(), nan_data()], tmp_path)
    assert main(["report", str(tmp_path), "--fail-on", "error"]) == 1
    assert "optimizer1" not in watch(plain, tmp_path).said
    assert main(["report", str(tmp_path), "--fail-on", "error"]) == 0


def test_replaced_optimizer_waits_for_the_earlier_ones_writer(tmp_path, monkeypatch):
    delays = iter([2.0])
    monkeypatch.setattr(StepsFile, "close", lambda _: time.sleep(next(delays, 0)))

    def program():
        model = nn.Linear(4, 1)
        for rate in (0.01, 0.001):
            optimizer = torch.optim.SGD(model.parameters(), rate)
            model(torch.ones(4)).backward()
            optimizer.step()

    watch(program, tmp_path)
    assert [line["step"] for line in read_steps(tmp_path)] == [0, 1]
    assert [path.parent for path in tmp_path.rglob("steps.jsonl")] == [tmp_path]


def test_state_that_is_saved_after_its_optimizer_has_gone_continues_its_run(tmp_path):
    def fit():
        model = nn.Linear(4, 1)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            model(torch.ones(4)).backward()
            optimizer.step()
        return model.state_dict(), optimizer.state_dict()

    def program():
        torch.save(saved := fit(), io.BytesIO())
        return saved

    saved = watch(program, tmp_path).result
    assert watch(lambda: train(range(3, 5), saved), tmp_path).column("step") == list(range(5))

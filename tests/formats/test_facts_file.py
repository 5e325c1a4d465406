"""What the batches showed is stored beside the steps, so that a report can word it again."""

import json
import math
import shutil

import pytest
import torch

from pymonitor import MonitoredOptimizer, diagnose, track
from pymonitor.formats import facts
from tests.support import ROOT, Run, codes, make_batch, make_norm_model, only, train_step


@pytest.fixture
def folder(tmp_path):
    model = make_norm_model()
    batches = [make_batch(seed, math.nan if seed in (5, 9) else None) for seed in range(12)]
    with MonitoredOptimizer(torch.optim.AdamW(model.parameters()), model, log_dir=tmp_path) as own:
        for batch in track(batches, own, progress=False):
            train_step(model, own, batch)
    return tmp_path


def origins(folder):
    findings = diagnose(folder)
    return {f.evidence["origin"]: f.evidence["steps"] for f in findings if f.code == "nonfinite"}


def test_report_takes_the_input_from_the_facts_and_not_from_the_saved_finding(folder):
    (folder / "findings.json").unlink()
    assert origins(folder) == {"input": [5, 9]}
    (folder / "facts.jsonl").unlink()
    assert origins(folder) == {"loss": [5, 9]}


@pytest.mark.parametrize(
    "change",
    [
        lambda line: line[:15],
        lambda line: "[]",
        lambda line: json.dumps(json.loads(line) | {"input": 7, "trace": {"message": 7}}),
        lambda line: json.dumps(json.loads(line) | {"time": 1}),
    ],
    ids=["torn", "no object", "wrong types", "another attempt's"],
)
def test_line_that_does_not_fit_costs_only_its_own_step(folder, change):
    header, first, second = (folder / "facts.jsonl").read_text().splitlines()
    (folder / "facts.jsonl").write_text("\n".join([header, change(first), second]))
    assert origins(folder) == {"loss": [5], "input": [9]}


def test_late_line_adds_to_its_step_even_after_a_torn_one(folder):
    path = folder / "facts.jsonl"
    first = json.loads(path.read_text().splitlines()[1])
    path.write_text(path.read_text() + '{"step":1')
    facts.append(folder, [facts.FactsLine(5, first["time"], {"batch_is_gone": True}, is_late=True)])
    evidence = only(diagnose(folder), "nonfinite").evidence
    assert (evidence["input"], evidence["batch_is_gone"]) == (first["input"], True)


def test_newer_version_is_not_read_and_the_report_says_so(folder):
    path = folder / "facts.jsonl"
    path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    assert "facts.jsonl is from a newer" in only(diagnose(folder), "uncertain_reading").message
    assert origins(folder) == {"loss": [5, 9]}


def test_file_of_the_users_is_left_alone_and_ours_moves_with_its_run(tmp_path):
    (tmp_path / "facts.jsonl").write_text("mine\n")
    with (run := Run(log_dir=tmp_path)).optimizer:
        for _ in track([torch.full((2,), math.nan)], run.optimizer, progress=False):
            run.step(loss=math.nan)
    assert origins(tmp_path) == {"input": [0]}
    Run(log_dir=tmp_path).settle(1).optimizer.close()
    assert (tmp_path / "facts.jsonl").read_text() == "mine\n"
    assert origins(tmp_path / "earlier-1") == {"input": [0]}


def test_run_from_before_this_file_keeps_its_findings_and_gets_new_ones_when_resumed(tmp_path):
    fixture = ROOT / "tests/fixtures/version_1"
    folder, model = shutil.copytree(fixture / "run", tmp_path / "run"), make_norm_model()
    with MonitoredOptimizer(torch.optim.AdamW(model.parameters()), model, log_dir=folder) as own:
        own.load_state_dict(torch.load(fixture / "checkpoint.pt")["optimizer"])
        train_step(model, own, make_batch(0, math.nan))
    assert origins(folder) == {"input": [12, 27], "loss": [30]}
    assert "bad_samples" in codes(own.findings())
    assert diagnose(folder) == own.findings()

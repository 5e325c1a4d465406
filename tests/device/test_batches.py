"""`track`, when a batch's verdict comes some steps after the batch."""

import math
import weakref
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

from pymonitor import track
from pymonitor.capture import tracker
from pymonitor.checks.batch.helpers import reread
from pymonitor.telemetry import writer
from tests.device.script import BAD, GOOD, SCRIPT, ScriptedRun
from tests.support import only


@pytest.fixture(autouse=True)
def _room_for_three_batches_and_a_slow_writer(monkeypatch):
    monkeypatch.setattr(tracker, "MAX_BYTES", 3 * 4 * 100)
    monkeypatch.setattr(writer, "_SECONDS_BETWEEN_DRAINS", 1000)


def run_and_loader(card, bad_steps, rows=4):
    script = [BAD if step in bad_steps else GOOD for step in range(32)]
    data = torch.rand(32 * rows, 25)
    data[[step * rows + 1 for step in bad_steps], 0] = math.nan
    run = ScriptedRun(card.device, script=script)
    return run, enumerate(track(DataLoader(data, rows), run.optimizer, progress=False))


def test_track_adds_no_read_and_times_steps_on_the_device(card):
    run = ScriptedRun(card.device)
    with card.no_reads():
        for index in track(range(20), run.optimizer):
            run.step(index)
    assert run.optimizer.flush()
    assert len(SCRIPT) > len(run.records) == 20
    assert all(r.scalars()["pymonitor/step_seconds"] > 0 for r in run.records[1:])


@pytest.mark.parametrize(("bad_steps", "rows"), [((5, 19, 20), 4), ((11, 30), 40)])
def test_bad_batches_are_kept_and_ordinary_ones_let_go(card, bad_steps, rows):
    (run, batches), held = run_and_loader(card, bad_steps, rows), {}
    with card.no_reads():
        for step, batch in batches:
            held[step] = weakref.ref(batch)
            run.step(step)
            if step % 2:
                card.catch_up()
    assert {step for step in range(8, 29) if held[step]() is not None} <= set(bad_steps)
    finding = only(run.optimizer.findings(), "bad_samples")
    assert finding.evidence["indices"] == [step * rows + 1 for step in bad_steps]
    assert "gone" not in finding.message


@pytest.mark.emulator_only
def test_batches_that_had_to_go_are_fetched_again_on_request(card):
    run, batches = run_and_loader(card, (11, 19))
    with card.no_reads():
        for step, _ in batches:
            run.step(step)
    assert "reread=True" in only(run.optimizer.findings(), "nonfinite").message
    findings = run.optimizer.findings(reread=True)
    assert only(findings, "bad_samples").evidence["indices"] == [45, 77]
    assert only(findings, "nonfinite").evidence["origin"] == "input"
    assert "gone" not in str(findings)


@pytest.mark.emulator_only
def test_data_set_that_cannot_be_read_again_costs_one_warning(card, monkeypatch, caplog):
    run, batches = run_and_loader(card, (11,))
    with card.no_reads():
        for step, _ in batches:
            run.step(step)
    monkeypatch.setattr(reread, "Contents", mock.Mock(side_effect=OSError("the file is gone")))
    for _ in range(2):
        finding = only(run.optimizer.findings(reread=True), "nonfinite")
    assert (finding.evidence["batch_is_gone"], "reread" in finding.message) == (True, False)
    assert caplog.text.count("the file is gone") == 1

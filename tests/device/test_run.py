"""`pymonitor run`, when the verdicts come some steps late."""

import contextlib
import math

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support import only
from tests.watch.programs import BAD_SAMPLE, make_data, watch


def train(card, inside, clips=False):
    model = torch.nn.ParameterDict({"a": torch.nn.Parameter(torch.ones(4, device=card.device))})
    optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
    with inside:
        for inputs, _ in DataLoader(make_data(math.nan), 4):
            optimizer.zero_grad()
            loss = (model.a * inputs.to(card.device, non_blocking=True)).square().mean()
            torch.autograd.backward(loss)  # inside `loss.backward()` the emulator's disguise is off
            if clips:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=False)
            optimizer.step()
    return bool(model.a.isfinite().all())


@pytest.mark.parametrize("clips", [False, True])
def test_watching_never_waits_for_the_device(card, tmp_path, clips):
    run = watch(lambda: train(card, card.no_reads(), clips), tmp_path)
    assert "pymonitor run:" not in run.said
    assert (run.result, run.column("action")) == (False, ["apply"] * 10)
    assert only(run.findings(), "bad_samples").evidence["indices"] == [BAD_SAMPLE]


def test_guard_skips_the_bad_step(card, tmp_path):
    run = watch(lambda: train(card, contextlib.nullcontext()), tmp_path, guards=True)
    assert (run.result, run.column("action")) == (True, ["apply"] * 5 + ["skip"] + ["apply"] * 4)

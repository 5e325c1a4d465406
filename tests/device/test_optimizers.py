"""Several optimizers on a device: in one wrapper, and taking turns."""

import math

import pytest
import torch
from torch.optim import SGD, AdamW, RMSprop

from pymonitor import MonitoredOptimizer
from tests.device.script import ScriptedRun, assert_same_result
from tests.support import assert_bit_identical, make_model, set_gradients, snapshot


def split(first, fused=None):
    return lambda params: [first(params[:2], 0.01), AdamW(params[2:], fused=fused)]


@pytest.mark.parametrize("fused", [None, True])
def test_list_of_fused_optimizers_shares_each_verdict_with_no_read(card, fused):
    run = ScriptedRun(card.device, split(SGD, fused))
    with card.no_reads():
        run.play()
    assert run.optimizer.sync_free
    assert_same_result(run.result(), ScriptedRun("cpu", split(SGD, True)).play().result())


def test_list_with_one_that_cannot_be_fused_waits_and_says_which(card, caplog):
    run = ScriptedRun(card.device, split(RMSprop)).play()
    assert "because RMSprop cannot skip a step on the device" in caplog.text
    assert_same_result(run.result(), ScriptedRun("cpu", split(RMSprop)).play().result())


def test_wrappers_that_take_turns_skip_apart_with_no_read(card):
    models = [make_model(device=card.device) for _ in range(2)]
    wrappers = [MonitoredOptimizer(AdamW(model.parameters()), model) for model in models]
    for model, norm in zip(models, (math.nan, 1), strict=True):
        set_gradients(model, norm)
    untouched = snapshot(models[0], wrappers[0])[0]
    with card.no_reads():
        for wrapper in wrappers * 3:
            wrapper.step()
    assert [wrapper.summary()["skipped"] for wrapper in wrappers] == [3, 0]
    assert_bit_identical(snapshot(models[0], wrappers[0])[0], untouched)
    assert not torch.equal(models[1][0].weight, untouched["0.weight"])

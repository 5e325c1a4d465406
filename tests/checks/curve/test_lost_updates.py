import math

import numpy as np
import pytest
import torch
from torch import optim

from tests.checks.curve.curves import (
    STEPS,
    guarded,
    healthy,
)
from tests.checks.curve.networks import network, train
from tests.support import codes


@pytest.mark.parametrize(
    ("dtype", "rate", "is_lost"),
    [
        (torch.bfloat16, lambda step: 1e-5, True),
        (torch.float32, lambda step: 1e-11, True),
        (torch.float32, lambda step: 1e-6, False),
        (torch.bfloat16, lambda step: 3e-3, False),
        (torch.bfloat16, lambda step: 3e-3 * step / 2000, False),
        (torch.bfloat16, lambda step: 3e-3 * 0.7**step, False),
    ],
    ids=["bfloat16", "absurd rate", "float32", "high rate", "warm-up", "decay"],
)
def test_updates_are_lost_only_at_a_steady_rate_below_the_precision(dtype, rate, is_lost):
    model = network(dtype=dtype)
    inner = optim.Adam(model.parameters())
    findings = train(model, inner, 32, lambda step: inner.param_groups[0].update(lr=rate(step)))
    lost = [f.evidence["dtype"] for f in findings if f.code == "lost_updates"]
    assert lost == [str(dtype).removeprefix("torch.")] * is_lost


def test_lost_updates_are_found_in_one_of_several_optimizers():
    model = network(dtype=torch.bfloat16)
    inner = [optim.SGD(model[:2].parameters(), 1e-5), optim.Adam(model[2:].parameters(), 1e-5)]
    assert "lost_updates" in codes(train(model, inner, 3))


@pytest.mark.parametrize(
    ("dtype", "first_share", "expected"),
    [("bfloat16", 0.1, []), ("float32", 0.1, []), ("bfloat16", 0.9, ["warning"])],
)
def test_updates_that_shrink_as_the_run_converges_are_not_lost(dtype, first_share, expected):
    is_early, is_checked = STEPS < 500, STEPS % 100 == 0
    columns = {
        "lost_share": np.where(is_checked, np.where(is_early, first_share, 0.9), math.nan),
        "lost_at_lr": np.ones(1000),
    }
    findings = guarded(healthy(), lost_dtype=[dtype] * 1000, **columns)
    assert [finding.severity for finding in findings] == expected

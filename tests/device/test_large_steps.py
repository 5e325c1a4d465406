"""More tensors, layers, metrics and ranks than a block has threads, against the host."""

import math

import pytest
import torch
from torch import nn, optim

from pymonitor import MonitoredOptimizer, Policy
from pymonitor.distributed import groups, many_ranks
from pymonitor.distributed.collectives import Collective
from pymonitor.guard.step import Guard
from tests.device.script import assert_same_result, facts_of

COUNT = 270


class LastOfManyRanks(Collective):
    """The others send zeros. Their masks have more words than a block has threads."""

    members = range(52 * COUNT)
    rank = members[-1]

    def __init__(self, group, device):
        self.group = group

    def add_up(self, tensor):
        pass


def play(device):
    model = nn.ModuleList(nn.BatchNorm1d(1) for _ in range(COUNT)).to(device)
    params, records = [layer.weight for layer in model], []
    inner = optim.SGD(params, 0.1)
    optimizer = MonitoredOptimizer(inner, model, policy=Policy(max_norm=4), sinks=[records.append])
    values = torch.linspace(0, 1, COUNT, device=device)
    for fault in (None, "gradient", "statistic"):
        for param, gradient in zip(params, values.clone().split(1), strict=True):
            param.grad = gradient
        if fault:
            (params[-1].grad if fault == "gradient" else model[-1].running_var).fill_(math.nan)
        else:
            optimizer.log({str(index): value for index, value in enumerate(values)})
        optimizer.step()
    assert optimizer.flush()
    assert [(r.reason, list(r.nonfinite), r.layer) for r in records] == [
        ("max_norm", [], None),
        ("nonfinite_grad", [f"{COUNT - 1}.weight"], None),
        ("running_stats", [], str(COUNT - 1)),
    ]
    return {
        "records": [{**facts_of(record), "ranks": record.ranks} for record in records],
        "summary": optimizer.summary(),
        "tensors": [torch.cat(params), torch.cat([layer.running_var for layer in model])],
    }


@pytest.mark.sanitized
@pytest.mark.parametrize("has_ranks", [False, True])
def test_the_last_of_each_counts(card, monkeypatch, has_ranks):
    if has_ranks:
        monkeypatch.setattr(groups, "find_group", lambda *_: "a group")
        monkeypatch.setattr(groups, "TorchCollective", LastOfManyRanks)
        monkeypatch.setattr(Guard, "is_leader", True)
        monkeypatch.setattr(many_ranks.ManyRanks, "_check_agreement", lambda *_: None)
    actual = play(card.device)
    assert_same_result(actual, play("cpu"))
    assert actual["records"][-1]["ranks"] == ((LastOfManyRanks.rank,) if has_ranks else ())

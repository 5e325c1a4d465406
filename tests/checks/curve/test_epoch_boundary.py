import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from pymonitor import MonitoredOptimizer, track
from tests.checks.batch.regression import pairs, shuffled
from tests.checks.curve.curves import STEPS, findings_for, healthy
from tests.support import only


@pytest.mark.parametrize(
    ("offset", "column", "value", "position", "difference"),
    [(0, "batches", 15, "first", "micro_batches"), (49, "samples", 16, "last", "batch_size")],
)
def test_epoch_boundary_says_what_differs(offset, column, value, position, difference):
    columns = {"batches": np.full(1000, 8), "samples": np.full(1000, 256)}
    loss, at_edge = healthy(), (offset == STEPS % 50) & (STEPS > 0) & (STEPS < 999)
    loss[at_edge] *= 1.9
    columns[column][at_edge] = value
    if column == "batches":
        columns["samples"] = 32 * columns["batches"]
    (finding,) = findings_for(loss, epoch=STEPS // 50, **columns)
    assert (finding.code, finding.evidence["position"]) == ("epoch_boundary", position)
    assert {"micro_batches", "batch_size", "length"} & set(finding.evidence) == {difference}


def test_micro_batches_left_over_from_the_last_epoch():
    model = nn.Linear(16, 1)
    optimizer = MonitoredOptimizer(torch.optim.AdamW(model.parameters()), model)
    for _ in range(6):
        for index, (x, y) in enumerate(
            track(shuffled(TensorDataset(*pairs(390))), optimizer, progress=False)
        ):
            (loss := (model(x) - y).square().mean() / 8).backward()
            optimizer.observe(loss)
            if index % 8 == 7:
                optimizer.step()
                optimizer.zero_grad()
    evidence = only(optimizer.findings(), "epoch_boundary").evidence
    assert evidence["micro_batches"] == {"at_edge": 15, "usual": 8}

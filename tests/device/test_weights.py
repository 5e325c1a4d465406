"""Weight norms and update ratios, from the kernels."""

import pytest
import torch
from torch import nn, optim

from pymonitor import MonitoredOptimizer
from tests.device.script import GOOD, ScriptedRun
from tests.model.test_weights import Reassigning, awkward_weights, stepped
from tests.support import only


def test_kernels_give_the_true_figures(card):
    weights = awkward_weights(card.device)
    # More rows than share a word of signs, and more tensors than fit in one launch.
    weights["large"] = torch.randn(33 * 16381 + 5, device=card.device)
    weights |= {f"n{n}": torch.full((1,), n + 1.0, device=card.device) for n in range(125)}
    norms, ratios, record = stepped(Reassigning, **weights)
    assert record.weight_norms == pytest.approx(norms, rel=1e-12)
    assert record.update_ratios["large"] == pytest.approx(ratios["large"], rel=0.02)
    assert {**record.update_ratios, "large": ratios["large"]} == pytest.approx(ratios, rel=1e-12)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_graph_samples_the_steps_that_the_device_counts(card):
    run = ScriptedRun(card.device, optim.SGD, [GOOD]).play()
    state = run.optimizer._guard.backend.state
    replay = card.capture(lambda: run.step(0))
    for _ in range(3):
        replay()
    state[:1].fill_(99)  # as if that many had been applied
    replay()
    replay()
    run.optimizer.flush()
    assert [(r.step, len(r.update_ratios)) for r in run.records] == [
        *((0, 4), (1, 4), (2, 4), (3, 0), (99, 0), (100, 4))
    ]


def test_lost_updates_are_found_with_no_wait(card):
    model = nn.Linear(20, 20, bias=False).to(card.device, torch.bfloat16)
    optimizer = MonitoredOptimizer(optim.AdamW(model.parameters(), lr=1e-6), model)
    model.weight.grad = torch.ones_like(model.weight)
    with card.no_reads():
        for _ in range(3):
            optimizer.step()
    assert only(optimizer.findings(), "lost_updates").evidence["parameter"] == "weight"

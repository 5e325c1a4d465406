"""A run whose losses and rates are given, whatever its weights are."""

import random

import torch

from pymonitor import MonitoredOptimizer
from tests.rewind.training import REWIND


def considered(loss_at, rate_at=lambda step: 0.01, edit_at=None, steps=300):
    """The evidence of each rewind that was made or considered."""
    model, noise = torch.nn.Linear(1, 1), random.Random(0)
    optimizer = MonitoredOptimizer(torch.optim.SGD(model.parameters()), model, policy=REWIND)
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate_at(step)
        if step == edit_at:
            with torch.no_grad():
                model.weight.zero_()
        optimizer.step(loss=loss_at(step, noise))
    return [finding.evidence for finding in optimizer.findings() if finding.code == "rewind"]


def causes(*script, **options):
    return {evidence["cause"] for evidence in considered(*script, **options)}

"""A small classifier, and its training."""

import torch
from torch import nn
from torch.nn import functional as F

from pymonitor import MonitoredOptimizer


def network(layers=4, activation=nn.ReLU, dtype=torch.float32):
    hidden = [part for _ in range(layers - 1) for part in (nn.Linear(16, 16), activation())]
    return nn.Sequential(*hidden, nn.Linear(16, 4)).to(dtype)


def train(model, inner, steps, before_step=lambda step: None, has_task=True, **arguments):
    with MonitoredOptimizer(inner, model, **arguments) as optimizer:
        for step in range(steps):
            before_step(step)
            inputs = torch.randn(64, 16)
            labels = inputs[:, :4].argmax(1) if has_task else torch.randint(4, (64,))
            loss = F.cross_entropy(model(inputs.to(model[0].weight.dtype)).float(), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step(loss=loss)
    return optimizer.findings()

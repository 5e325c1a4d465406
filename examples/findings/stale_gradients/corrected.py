"""The gradients are cleared before each backward pass."""

import torch
from torch import nn

from pymonitor import MonitoredOptimizer

model = nn.Linear(8, 1)
with MonitoredOptimizer(torch.optim.Adam(model.parameters(), 0.01), model) as optimizer:
    for inputs in torch.randn(30, 32, 8):
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss=loss)
findings = optimizer.findings()
print(*findings, sep="\n")

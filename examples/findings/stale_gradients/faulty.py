"""The loop never calls `zero_grad()`."""

import torch
from torch import nn

from pymonitor import MonitoredOptimizer

model = nn.Linear(8, 1)
with MonitoredOptimizer(torch.optim.Adam(model.parameters(), 0.01), model) as optimizer:
    for inputs in torch.randn(30, 32, 8):
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        loss.backward()
        optimizer.step(loss=loss)
findings = optimizer.findings()
print(*findings, sep="\n")

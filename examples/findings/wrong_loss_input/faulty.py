"""The model ends in a softmax, and `cross_entropy` applies another."""

import torch
from torch import nn

from pymonitor import MonitoredOptimizer

model = nn.Sequential(nn.Linear(8, 3), nn.Softmax(dim=1))
with MonitoredOptimizer(torch.optim.Adam(model.parameters(), 0.01), model) as optimizer:
    for inputs in torch.randn(30, 32, 8):
        loss = nn.functional.cross_entropy(model(inputs), inputs[:, :3].argmax(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss=loss)
findings = optimizer.findings()
print(*findings, sep="\n")

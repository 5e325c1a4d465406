"""The head is replaced after the optimizer has been built."""

import torch
from torch import nn

from pymonitor import MonitoredOptimizer

model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 10))
adam = torch.optim.Adam(model.parameters(), 0.01)
model[2] = nn.Linear(16, 1)
with MonitoredOptimizer(adam, model) as optimizer:
    for inputs in torch.randn(30, 32, 8):
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        model.zero_grad()
        loss.backward()
        optimizer.step(loss=loss)
findings = optimizer.findings()
print(*findings, sep="\n")

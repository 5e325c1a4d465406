"""The schedule is stepped once an epoch."""

import torch
from torch import nn

from pymonitor import MonitoredOptimizer

model = nn.Linear(8, 1)
with MonitoredOptimizer(torch.optim.Adam(model.parameters(), 0.01), model) as optimizer:
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.3)
    for _ in range(2):
        for inputs in torch.randn(20, 32, 8):
            loss = (model(inputs) - inputs[:, :1]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step(loss=loss)
        schedule.step()
findings = optimizer.findings()
print(*findings, sep="\n")

"""The schedule raises the learning rate where it was meant to lower it."""

import torch

from pymonitor import MonitoredOptimizer

model = torch.nn.Linear(8, 1)
batches = torch.randn(200, 32, 8)
inner = torch.optim.Adam(model.parameters(), 0.03)
with MonitoredOptimizer(inner, model) as optimizer:
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=120, gamma=100)
    for inputs in batches:
        loss = (model(inputs) - inputs[:, :1] - torch.randn(32, 1) / 3).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss=loss)
        schedule.step()
findings = optimizer.findings()
print(*findings, sep="\n")

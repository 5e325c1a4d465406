"""Each step does the same work."""

import time

import torch

from pymonitor import MonitoredOptimizer

model = torch.nn.Linear(8, 1)
batches = torch.randn(70, 32, 8)
with MonitoredOptimizer(torch.optim.Adam(model.parameters(), 0.01), model) as optimizer:
    for inputs in batches:
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss=loss)
        time.sleep(0.0003)
findings = optimizer.findings()
print(*findings, sep="\n")

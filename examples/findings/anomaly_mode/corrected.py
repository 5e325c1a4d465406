"""It is off again."""

import torch

from pymonitor import MonitoredOptimizer

model = torch.nn.Linear(8, 1)
batches = torch.randn(20, 32, 8)
inner = torch.optim.Adam(model.parameters(), 0.01)
with MonitoredOptimizer(inner, model) as optimizer:
    for inputs in batches:
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss=loss)
findings = optimizer.findings()
print(*findings, sep="\n")

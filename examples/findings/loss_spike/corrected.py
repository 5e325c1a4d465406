"""Each batch is scaled by its own deviation."""

import torch

from pymonitor import MonitoredOptimizer

model = torch.nn.Linear(8, 1)
batches = torch.randn(100, 32, 8)
batches[60] *= 30
batches /= batches.std((1, 2), keepdim=True)
with MonitoredOptimizer(torch.optim.Adam(model.parameters(), 0.01), model) as optimizer:
    for inputs in batches:
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss=loss)
findings = optimizer.findings()
print(*findings, sep="\n")

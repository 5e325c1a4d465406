"""The loop clips the gradients itself, so the wrapper never sees their true norm."""

import torch

from pymonitor import MonitoredOptimizer

model = torch.nn.Linear(8, 1)
batches = torch.randn(100, 32, 8)
with MonitoredOptimizer(torch.optim.Adam(model.parameters(), 0.001), model) as optimizer:
    for inputs in batches:
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step(loss=loss)
findings = optimizer.findings()
print(*findings, sep="\n")

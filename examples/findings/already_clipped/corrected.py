"""The wrapper measures the gradients, and then clips them."""

import torch

from pymonitor import MonitoredOptimizer, Policy

model = torch.nn.Linear(8, 1)
batches = torch.randn(100, 32, 8)
inner = torch.optim.Adam(model.parameters(), 0.001)
with MonitoredOptimizer(inner, model, policy=Policy(max_norm=2)) as optimizer:
    for inputs in batches:
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss=loss)
findings = optimizer.findings()
print(*findings, sep="\n")

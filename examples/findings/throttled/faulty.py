"""The ceiling is far below the gradient's usual norm."""

import torch

from pymonitor import MonitoredOptimizer, Policy

model = torch.nn.Linear(8, 1)
batches = torch.randn(100, 32, 8)
inner = torch.optim.SGD(model.parameters(), 0.01)
with MonitoredOptimizer(inner, model, policy=Policy(max_norm=0.1)) as optimizer:
    for inputs in batches:
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss=loss)
findings = optimizer.findings()
print(*findings, sep="\n")

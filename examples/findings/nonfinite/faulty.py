"""The loss is a root, whose gradient is not finite where its argument is zero."""

import torch

from pymonitor import MonitoredOptimizer

model = torch.nn.Linear(8, 1)
batches = torch.randn(100, 32, 8)
weights = torch.ones(100, 32, 1)
weights[40, 3] = 0  # a sample that is masked out
with MonitoredOptimizer(torch.optim.Adam(model.parameters(), 0.01), model) as optimizer:
    for inputs, weight in zip(batches, weights, strict=True):
        errors = weight * (model(inputs) - inputs[:, :1]).square()
        loss = errors.sqrt().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss=loss)
findings = optimizer.findings()
print(*findings, sep="\n")

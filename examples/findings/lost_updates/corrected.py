"""The weights are in float32, and only the arithmetic is in bfloat16."""

import torch

from pymonitor import MonitoredOptimizer

model = torch.nn.Linear(8, 1)
batches = torch.randn(20, 32, 8)
with MonitoredOptimizer(torch.optim.Adam(model.parameters(), 1e-6), model) as optimizer:
    for inputs in batches:
        with torch.autocast("cpu", torch.bfloat16):
            outputs = model(inputs)
        loss = (outputs - inputs[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss=loss)
findings = optimizer.findings()
print(*findings, sep="\n")

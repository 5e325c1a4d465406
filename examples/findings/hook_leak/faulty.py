"""The hook that clamps a gradient is registered again on every step."""

import torch

from pymonitor import MonitoredOptimizer

model = torch.nn.Linear(8, 1)
with MonitoredOptimizer(torch.optim.Adam(model.parameters(), 0.01), model) as optimizer:
    for inputs in torch.randn(70, 32, 8):
        model.weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss=loss)
findings = optimizer.findings()
print(*findings, sep="\n")

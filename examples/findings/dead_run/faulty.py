"""The first layer's bias is so low that none of its units ever fires."""

import torch

from pymonitor import MonitoredOptimizer

model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
torch.nn.init.constant_(model[0].bias, -10)
batches = torch.randn(100, 32, 8)
with MonitoredOptimizer(torch.optim.Adam(model.parameters(), 0.01), model) as optimizer:
    for inputs in batches:
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss=loss)
findings = optimizer.findings()
print(*findings, sep="\n")

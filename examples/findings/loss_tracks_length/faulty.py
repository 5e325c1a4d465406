"""The loss is a sum over batches of many sizes, so its curve is all spikes."""

import torch

from pymonitor import MonitoredOptimizer, track

model = torch.nn.Linear(8, 1)
batches = [torch.randn(size, 8) for size in torch.randint(30, 300, (60,)).tolist()]
with MonitoredOptimizer(torch.optim.Adam(model.parameters(), 0.01), model) as optimizer:
    for inputs in track(batches, optimizer, progress=False):
        loss = (model(inputs) - inputs[:, :1]).square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss=loss)
findings = optimizer.findings()
print(*findings, sep="\n")

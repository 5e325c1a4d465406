"""Each batch is prepared while the model waits."""

import time

import torch

from pymonitor import MonitoredOptimizer, track


def decoded(batch):
    time.sleep(0.02)
    return batch


model = torch.nn.Linear(8, 1)
batches = map(decoded, torch.randn(12, 32, 8))
with MonitoredOptimizer(torch.optim.Adam(model.parameters(), 0.01), model) as optimizer:
    for inputs in track(batches, optimizer, progress=False):
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss=loss)
findings = optimizer.findings()
print(*findings, sep="\n")

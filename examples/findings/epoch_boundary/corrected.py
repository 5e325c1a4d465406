"""The batches are counted across epochs."""

import torch

from pymonitor import MonitoredOptimizer, track

model = torch.nn.Linear(8, 1)
batches = torch.randn(15, 32, 8)
with MonitoredOptimizer(torch.optim.Adam(model.parameters(), 0.001), model) as optimizer:
    for epoch in range(8):
        for number, inputs in enumerate(track(batches, optimizer, progress=False), 1):
            loss = (model(inputs) - inputs[:, :1]).square().mean() / 4
            loss.backward()
            optimizer.observe(loss)
            if (epoch * len(batches) + number) % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
findings = optimizer.findings()
print(*findings, sep="\n")

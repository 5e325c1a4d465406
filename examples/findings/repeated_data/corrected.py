"""Each epoch begins with `set_epoch`."""

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from pymonitor import MonitoredOptimizer, track

data = torch.randn(640, 8)
sampler = DistributedSampler(data, num_replicas=2, rank=0)
loader = DataLoader(data, batch_size=32, sampler=sampler)
model = nn.Linear(8, 1)
with MonitoredOptimizer(torch.optim.Adam(model.parameters(), 0.01), model) as optimizer:
    for epoch in range(2):
        print(f"Epoch {epoch}")
        sampler.set_epoch(epoch)
        for inputs in track(loader, optimizer, progress=False):
            loss = (model(inputs) - inputs[:, :1]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step(loss=loss)
findings = optimizer.findings()
print(*findings, sep="\n")

"""One sample of the data set has a NaN."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from pymonitor import MonitoredOptimizer, track

data = torch.randn(640, 8)
data[333, 5] = torch.nan
loader = DataLoader(data, batch_size=32, shuffle=True)
model = nn.Linear(8, 1)
with MonitoredOptimizer(torch.optim.Adam(model.parameters(), 0.01), model) as optimizer:
    for inputs in track(loader, optimizer, progress=False):
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss=loss)
findings = optimizer.findings()
print(*findings, sep="\n")

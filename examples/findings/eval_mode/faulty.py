"""The first validation leaves the model in `eval()` mode."""

import torch
from torch import nn

from pymonitor import MonitoredOptimizer

model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Linear(16, 1))
with MonitoredOptimizer(torch.optim.Adam(model.parameters(), 0.01), model) as optimizer:
    for _ in range(3):
        for inputs in torch.randn(12, 32, 8):
            loss = (model(inputs) - inputs[:, :1]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step(loss=loss)
        model.eval()
        with torch.no_grad():
            predictions = model(torch.randn(32, 8))
findings = optimizer.findings()
print(*findings, sep="\n")

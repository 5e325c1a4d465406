"""The pictures are scaled and centred."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pymonitor import MonitoredOptimizer, track

pictures = torch.randint(256, (320, 1, 8, 8)).float()
pictures = (pictures / 255 - 0.5) / 0.29
loader = DataLoader(TensorDataset(pictures, torch.randint(10, (320,))), batch_size=32)
model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
with MonitoredOptimizer(torch.optim.Adam(model.parameters(), 0.01), model) as optimizer:
    for inputs, labels in track(loader, optimizer, progress=False):
        loss = nn.functional.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss=loss)
findings = optimizer.findings()
print(*findings, sep="\n")

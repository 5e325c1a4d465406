"""Each process opens a handle of its own."""

import os

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from pymonitor import MonitoredOptimizer, track


class Handle:
    """Stands in for a handle of HDF5 or LMDB, which is unsafe in any process but its opener's."""

    def __init__(self):
        self.opener = os.getpid()

    def read(self, index):
        is_misread = index == 333 and os.getpid() != self.opener
        return torch.full((8,), torch.nan) if is_misread else torch.randn(8)


class Samples(Dataset):
    def __init__(self):
        self.handle = Handle()

    def __len__(self):
        return 640

    def __getitem__(self, index):
        if self.handle.opener != os.getpid():
            self.handle = Handle()
        return self.handle.read(index)


loader = DataLoader(Samples(), batch_size=32, num_workers=1, multiprocessing_context="fork")
model = nn.Linear(8, 1)
with MonitoredOptimizer(torch.optim.Adam(model.parameters(), 0.01), model) as optimizer:
    for inputs in track(loader, optimizer, progress=False):
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss=loss)
findings = optimizer.findings(reread=True)
print(*findings, sep="\n")

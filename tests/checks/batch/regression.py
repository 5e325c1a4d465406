"""A linear regression under `track`."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from pymonitor import MonitoredOptimizer, track


def pairs(count=400):
    inputs = torch.randn(count, 16)
    return inputs, inputs[:, :1].clone()


def fit(loader, epochs=1, each_step=lambda model: None, loss_of=None, **arguments):
    model = nn.Linear(16, 1)
    optimizer = MonitoredOptimizer(torch.optim.AdamW(model.parameters()), model, **arguments)
    for _ in range(epochs):
        for batch in track(loader, optimizer, progress=False):
            optimizer.zero_grad()
            loss = (loss_of or (lambda m, x, y: (m(x) - y).square().mean()))(model, *batch)
            loss.backward()
            each_step(model)
            optimizer.step(loss=loss)
    return optimizer


def shuffled(dataset, **options):
    return DataLoader(dataset, batch_size=10, shuffle=True, **options)

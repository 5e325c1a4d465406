"""The features are detached to be logged, and the head then gets the detached ones."""

import torch
from torch import nn

from pymonitor import MonitoredOptimizer


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(8, 16), nn.Linear(16, 1)

    def forward(self, inputs):
        features = self.encoder(inputs).detach()
        self.logged_mean = features.mean()
        return self.head(features.tanh())


model = Net()
with MonitoredOptimizer(torch.optim.Adam(model.parameters(), 0.01), model) as optimizer:
    for inputs in torch.randn(30, 32, 8):
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss=loss)
findings = optimizer.findings()
print(*findings, sep="\n")

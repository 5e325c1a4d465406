"""Two optimizers in one program, each with its own history and logs."""

import math

import torch
from torch import nn

from pymonitor import MonitoredOptimizer, track

generator = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
critic = nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))
for_generator, for_critic = (
    MonitoredOptimizer(torch.optim.Adam(net.parameters()), net, log_dir="runs/gan", name=name)
    for name, net in (("generator", generator), ("critic", critic))
)

batches = list(torch.randn(50, 64, 2) + 3)
batches[20][0, 0] = math.nan  # an injected fault, which only the critic sees
for real in track(batches, for_generator, for_critic):
    fake = generator(torch.randn(64, 4))
    loss = nn.functional.softplus(torch.cat([-critic(real), critic(fake.detach())])).mean()
    for_critic.zero_grad()
    loss.backward()
    for_critic.step(loss=loss)

    loss = nn.functional.softplus(-critic(fake)).mean()
    for_generator.zero_grad()
    loss.backward()
    for_generator.step(loss=loss)

print("generator", for_generator.summary())
print("critic", for_critic.summary())

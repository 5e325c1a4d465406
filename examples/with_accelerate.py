"""An Accelerate loop with gradient accumulation. Two lines are pymonitor's."""

import math

import torch
from accelerate import Accelerator
from torch import nn
from torch.distributed import group

from pymonitor import MonitoredOptimizer, Policy

data = torch.randn(1600, 16)
data[700, 0] = math.nan  # an injected fault
accelerator = Accelerator(gradient_accumulation_steps=2)
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters())
optimizer = monitor = MonitoredOptimizer(  # the first
    optimizer, model, policy=Policy(max_norm=1.0), log_dir="runs/accel", process_group=group.WORLD
)
loader = torch.utils.data.DataLoader(data, batch_size=16)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for x in loader:
    with accelerator.accumulate(model):
        loss = nn.functional.mse_loss(model(x), x[:, :1])
        accelerator.backward(loss)
        # The second, in the place of accelerator.clip_grad_norm_.
        monitor.observe(loss / accelerator.gradient_accumulation_steps)
        optimizer.step()
        optimizer.zero_grad()

print(monitor.summary())
accelerator.end_training()

"""Only the number is kept."""

import torch

from pymonitor import MonitoredOptimizer

model = torch.nn.Linear(8, 1)
batches = torch.randn(170, 32, 8)
held_out, history = torch.randn(2**20, 8), []
with MonitoredOptimizer(torch.optim.Adam(model.parameters(), 0.01), model) as optimizer:
    for step, inputs in enumerate(batches):
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss=loss)
        if step % 32 == 0:
            history.append(model(held_out.clone()).mean().item())
            optimizer.flush()  # only because this program is so short
findings = optimizer.findings()
print(*findings, sep="\n")

"""A line that was meant for a copy of the model fills a weight of the model itself."""

import torch

from pymonitor import MonitoredOptimizer, Policy

model = torch.nn.Linear(8, 1)
batches = torch.randn(200, 32, 8)
inner = torch.optim.Adam(model.parameters(), 0.01)
with MonitoredOptimizer(inner, model, policy=Policy(on_divergence="rewind")) as optimizer:
    for step, inputs in enumerate(batches):
        if step == 120:
            blank = model.weight.detach().fill_(torch.nan)
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss=loss)
findings = optimizer.findings()
print(*findings, sep="\n")

"""The weights are in bfloat16, in which an update of a millionth rounds to nothing."""

import torch

from pymonitor import MonitoredOptimizer

model = torch.nn.Linear(8, 1).bfloat16()
batches = torch.randn(20, 32, 8)
with MonitoredOptimizer(torch.optim.Adam(model.parameters(), 1e-6), model) as optimizer:
    for inputs in batches:
        outputs = model(inputs.bfloat16())
        loss = (outputs - inputs[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss=loss)
findings = optimizer.findings()
print(*findings, sep="\n")

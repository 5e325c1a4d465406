"""It prints the loss too."""

from pathlib import Path

import torch

from pymonitor import diagnose

model = torch.nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
with Path("train.log").open("w") as log:
    for step, inputs in enumerate(torch.randn(50, 32, 8)):
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss:.4f} grad_norm {model.weight.grad.norm():.4f}", file=log)
findings = diagnose("train.log")
print(*findings, sep="\n")

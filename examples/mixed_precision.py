"""float16 with a GradScaler, a compiled model, and a checkpoint. Run it twice to resume."""

from pathlib import Path

import torch
from torch import nn

from pymonitor import MonitoredOptimizer, Policy

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 1)).to(device)
optimizer = MonitoredOptimizer(
    torch.optim.AdamW(model.parameters()), model, policy=Policy(max_norm=1.0), log_dir="runs/amp"
)
scaler = torch.amp.GradScaler(device)
parts = {"model": model, "optimizer": optimizer, "scaler": scaler}

checkpoint = Path("runs/amp/checkpoint.pt")
if checkpoint.exists():
    for name, state in torch.load(checkpoint, weights_only=True).items():
        parts[name].load_state_dict(state)

compiled = torch.compile(model, backend="aot_eager")
for _ in range(50):
    x = torch.randn(32, 16, device=device)
    with torch.autocast(device, torch.float16):
        loss = nn.functional.mse_loss(compiled(x), x[:, :1])
    scaler.scale(loss).backward()
    scaler.step(optimizer, loss=loss)  # no unscale_ and no clip_grad_norm_
    scaler.update()
    optimizer.zero_grad()

torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
print(optimizer.summary())

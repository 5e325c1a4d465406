"""torchrun --nproc-per-node 2 examples/many_ranks.py [fsdp]"""

import math
import os
import sys

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

from pymonitor import MonitoredOptimizer

device = torch.device("cpu")
if torch.cuda.is_available():
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")

model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1)).to(device)
model = fully_shard(model) if "fsdp" in sys.argv else nn.parallel.DistributedDataParallel(model)
optimizer = MonitoredOptimizer(torch.optim.AdamW(model.parameters()), model, log_dir="runs/ranks")

for step in range(50):
    x = torch.randn(32, 16, device=device)
    if step == 20 and distributed.get_rank() == 1:
        x[0, 0] = math.nan  # an injected fault
    loss = nn.functional.mse_loss(model(x), x[:, :1])
    loss.backward()
    optimizer.step(loss=loss)
    optimizer.zero_grad()

optimizer.close()
print(optimizer.summary())
distributed.destroy_process_group()

"""The demo's training as a plain program. For each number on stdin, it times that many steps."""

import itertools
import sys
import time

import torch
from torch.utils.data import DataLoader, TensorDataset

from pymonitor.cli.demo_task import TokenBatch, Transformer, load, loss_on

text = torch.cat([batch.text for batch in load(500)[0]])
loader = DataLoader(TensorDataset(text, torch.ones(len(text), text.size(1) - 1)), 24, shuffle=True)
batches = itertools.chain.from_iterable(itertools.repeat(loader))
torch.manual_seed(0)
model = Transformer()
optimizer = torch.optim.AdamW(model.parameters(), 6e-3, fused=True)
for line in sys.stdin:
    began = time.perf_counter()
    for batch in itertools.islice(batches, int(line)):
        loss_on(model, TokenBatch(*batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
    print(time.perf_counter() - began, flush=True)

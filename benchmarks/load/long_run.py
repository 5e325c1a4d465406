"""A million steps of a tiny model at full speed."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from pymonitor import MonitoredOptimizer, track

_STEPS_AN_EPOCH = 10_000


def million_steps() -> Iterator[str]:
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    batches = [(x, x[:, :1] + torch.randn(16, 1)) for x in torch.randn(_STEPS_AN_EPOCH, 16, 4)]
    inner = torch.optim.SGD(model.parameters(), 0.01)
    memory, began = [], time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        with MonitoredOptimizer(inner, model, log_dir=folder) as optimizer:
            for _ in range(100):
                for x, y in track(batches, optimizer, progress=False):
                    loss = torch.nn.functional.mse_loss(model(x), y)
                    loss.backward()
                    optimizer.step(loss=loss)
                    optimizer.zero_grad()
                memory.append(psutil.Process().memory_info().rss / 2**20)
        summary, steps_file = optimizer.summary(), Path(folder, "steps.jsonl")
        steps = summary["steps"]
        with steps_file.open() as lines:
            written = sum(line.startswith('{"step"') for line in lines)
        events = sum(path.stat().st_size for path in Path(folder).glob("events.*"))
        yield f"{steps:,} steps in {time.perf_counter() - began:.0f} s"
        yield f"{written:,} in steps.jsonl, {summary['dropped']} dropped"
        yield f"memory after the first 50,000 steps: at most {max(memory[4:]) - memory[4]:+.1f} MB"
        yield f"bytes a step in steps.jsonl: {steps_file.stat().st_size / steps:.0f}"
        yield f"bytes a step in TensorBoard's file: {events / steps:.0f}"
        yield f"findings: {[(finding.code, finding.severity) for finding in optimizer.findings()]}"

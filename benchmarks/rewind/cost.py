"""What the rewind adds to GPT-2's step. It is timed directly, since the machine drifts by more."""

import statistics
import time
from collections.abc import Iterator

import torch

from pymonitor import MonitoredOptimizer, Policy

_STEPS = 200  # over which snapshots are at their most frequent


def _timed(owner: object, method: str) -> list[float]:
    original, seconds = getattr(owner, method), []

    def timed(*args: object) -> object:
        began = time.perf_counter()
        result = original(*args)
        seconds.append(time.perf_counter() - began)
        return result

    setattr(owner, method, timed)
    return seconds


def lines() -> Iterator[str]:
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config())
    inner = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    with MonitoredOptimizer(inner, model, policy=Policy(on_divergence="rewind")) as optimizer:
        watched = _timed(optimizer._monitor.rewind, "step")
        guarded = _timed(optimizer._guard, "step")
        began = time.perf_counter()
        for tokens in torch.randint(50257, (_STEPS, 1, 128)):
            optimizer.zero_grad()
            (loss := model(tokens, labels=tokens).loss).backward()
            optimizer.step(loss=loss)
        whole = time.perf_counter() - began
    first, *later = (outer - inner for outer, inner in zip(watched, guarded, strict=True))
    usual, step = statistics.median(later), (whole - first - sum(later)) / _STEPS
    snapshots = [seconds for seconds in later if seconds > 50 * usual]
    yield f"GPT-2 124M's step, without the rewind's part: {step:.2f} s"
    yield f"The first step takes {first:.2f} s more, and an ordinary one {1e3 * usual:.2f} ms."
    yield f"{len(snapshots)} snapshots took {', '.join(f'{s:.2f}' for s in snapshots)} s."
    yield f"In all, over {_STEPS} steps: {(first + sum(later)) / (step * _STEPS):.2%}"

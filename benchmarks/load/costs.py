"""What the monitor adds, with everything switched on."""

import collections
import contextlib
import itertools
import tempfile
import time
from collections.abc import Iterator

import torch

from pymonitor import MonitoredOptimizer, track
from pymonitor.cli.bench_cases import OURS, Case, stepping
from pymonitor.cli.bench_timing import Spread, interleave, repeated

CPU = torch.device("cpu")


def _ratio(ours: list[float], theirs: list[float]) -> str:
    spread = Spread.of([our / their for our, their in zip(ours, theirs, strict=True)])
    return f"{spread.median:.3f}x (quartiles {spread.low:.3f} to {spread.high:.3f})"


def tracking() -> Iterator[str]:
    """The training thread's own time, for a batch and for its share of the step."""
    model = torch.nn.Linear(4, 4)
    model(torch.ones(4)).sum().backward()
    ids = torch.zeros(8, 128, dtype=torch.int64)
    batches = {"a pair": (torch.ones(8, 3, 32, 32), ids), "a dict of 4": dict.fromkeys("abcd", ids)}
    with MonitoredOptimizer(torch.optim.AdamW(model.parameters(), fused=True), model) as optimizer:

        def seconds_a_step(loader: Iterator[object]) -> float:
            began = time.thread_time()
            for _ in loader:
                optimizer.step(loss=1.0)
            return (time.thread_time() - began) / 2000

        for name, batch in batches.items():
            with contextlib.redirect_stderr(tempfile.TemporaryFile("w")):
                extra = [
                    seconds_a_step(track([batch] * 2000, optimizer))
                    - seconds_a_step([batch] * 2000)
                    for _ in range(15)
                ]
            yield f"track(), with a bar, on {name}: {1e6 * Spread.of(extra).median:.1f} us a batch"
            began = time.thread_time()
            collections.deque(track([batch] * 20_000, optimizer, progress=False), maxlen=0)
            yield f"  of which iterating alone: {(time.thread_time() - began) * 50:.1f} us"


def many_tensors() -> Iterator[str]:
    with (
        stepping(Case([(1024,)] * 1000), CPU, tracks=True) as few,
        stepping(Case([(1024,)] * 10_000), CPU, tracks=True) as many,
    ):
        contenders = {
            (n, c): both[c] for n, both in enumerate((few, many)) for c in (OURS, "bare step")
        }
        samples = interleave(contenders, 15, CPU)
    for name in (OURS, "bare step"):
        yield f"10,000 tensors over 1,000, {name}: {_ratio(samples[1, name], samples[0, name])}"


def whole_training_step() -> Iterator[str]:
    from transformers import GPT2Config, GPT2LMHeadModel

    model, tokens = GPT2LMHeadModel(GPT2Config()), torch.randint(50257, (1, 128))
    bare = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def backward() -> torch.Tensor:
        bare.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        return loss

    def unguarded() -> None:
        backward()
        bare.step()

    with (
        tempfile.TemporaryDirectory() as folder,
        MonitoredOptimizer(bare, model, log_dir=folder) as ours,
    ):

        def guarded(calls: int) -> None:
            for _ in track(itertools.repeat(tokens, calls), ours, progress=False):
                ours.step(loss=backward())
            ours.flush()

        samples = interleave({"ours": guarded, "bare": repeated(unguarded)}, 60, CPU)
    seconds = Spread.of(samples["bare"]).median
    yield f"GPT-2 124M step over the unguarded one ({seconds:.2f} s): {_ratio(*samples.values())}"

"""What `pymonitor run` adds to the demo's training step."""

import contextlib
import io
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

from pymonitor.cli.bench_timing import Spread
from pymonitor.cli.demo_task import Batch, Transformer, load, loss_on
from pymonitor.watch.session import Options, Session

# A run's first steps are looked at more closely than the rest. They are timed apart.
_FIRST_STEPS, _STEPS, _ROUNDS = 16, 200, 15
_MODES = {"pymonitor run": False, "pymonitor run --guard": True}


def demo_step() -> Iterator[str]:
    """Each sample is a whole run, with its background threads, since the patches are global."""
    text = torch.cat([batch.text for batch in load(_FIRST_STEPS + _STEPS)[0]])
    loader = DataLoader(TensorDataset(text, torch.ones(len(text), text.size(1) - 1)), 24)
    order, samples = ["bare", *_MODES], {name: [] for name in ("bare", *_MODES)}
    for _ in range(_ROUNDS + 1):
        for name in order:
            with _watched(_MODES[name]) if name in _MODES else contextlib.nullcontext():
                samples[name].append(_train(loader))
        order.append(order.pop(0))
    bare = samples["bare"][1:]  # the first round imports
    yield f"The demo's step, bare: {1e3 * Spread.of([t[1] for t in bare]).median / _STEPS:.2f} ms"
    for name in _MODES:
        pairs = list(zip(samples[name][1:], bare, strict=True))
        ratio = Spread.of([ours[1] / theirs[1] for ours, theirs in pairs])
        start = Spread.of([ours[0] - theirs[0] for ours, theirs in pairs])
        yield (
            f"  under {name}: {ratio.median:.3f}x (quartiles {ratio.low:.3f} to {ratio.high:.3f}), "
            f"and {start.median:.2f} s more for the first {_FIRST_STEPS} steps"
        )


@contextlib.contextmanager
def _watched(guards: bool) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.redirect_stderr(io.StringIO()):
            session = Session(Options(Path(folder), guards))
        session.begin()
        try:
            yield
        finally:
            session.end()
        recorded = Path(folder, "steps.jsonl").read_text().count('{"step"')
        assert recorded == _FIRST_STEPS + _STEPS, f"{recorded} steps were recorded"


def _train(loader: DataLoader) -> tuple[float, float]:
    """The seconds of the set-up with the first steps, and of the rest."""
    torch.manual_seed(0)
    began = time.perf_counter()
    model = Transformer()
    optimizer = torch.optim.AdamW(model.parameters(), 6e-3, fused=True)
    for step, batch in enumerate(loader):
        if step == _FIRST_STEPS:
            settled = time.perf_counter()
        loss_on(model, Batch(*batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return settled - began, time.perf_counter() - settled

"""What `pymonitor run` adds to the demo's training step."""

import contextlib
import io
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader, TensorDataset

from pymonitor.cli.bench_timing import Spread
from pymonitor.cli.demo_task import Batch, Transformer, load, loss_on
from pymonitor.watch.session import Options, Session

# The first steps include the set-up, and the early ones are searched for empty sequences.
_FIRST_STEPS, _EARLY_STEPS, _STEPS, _ROUNDS = 16, 256, 456, 11
_MODES = {"pymonitor run": False, "pymonitor run --guard": True}


class _Seconds(NamedTuple):
    first: float
    early: float
    later: float


def demo_step() -> Iterator[str]:
    """Each sample is a whole run, with its background threads, since the patches are global."""
    text = torch.cat([batch.text for batch in load(_STEPS)[0]])
    loader = DataLoader(TensorDataset(text, torch.ones(len(text), text.size(1) - 1)), 24)
    order, samples = ["bare", *_MODES], {name: [] for name in ("bare", *_MODES)}
    for _ in range(_ROUNDS + 1):
        for name in order:
            with _watched(_MODES[name]) if name in _MODES else contextlib.nullcontext():
                samples[name].append(_train(loader))
        order.append(order.pop(0))
    bare = samples["bare"][1:]  # the first round imports
    step = Spread.of([times.later for times in bare]).median / (_STEPS - _EARLY_STEPS)
    yield f"The demo's step, bare: {1e3 * step:.2f} ms"
    for name in _MODES:
        pairs = list(zip(samples[name][1:], bare, strict=True))
        start = Spread.of([ours.first - theirs.first for ours, theirs in pairs])
        yield f"  under {name}: {start.median:.2f} s more for the first {_FIRST_STEPS} steps"
        for which, ratios in (
            (f"up to step {_EARLY_STEPS}", [ours.early / theirs.early for ours, theirs in pairs]),
            ("after that", [ours.later / theirs.later for ours, theirs in pairs]),
        ):
            ratio = Spread.of(ratios)
            quartiles = f"quartiles {ratio.low:.3f} to {ratio.high:.3f}"
            yield f"    {which}: {ratio.median:.3f}x ({quartiles})"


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
        assert recorded == _STEPS, f"{recorded} steps were recorded"


def _train(loader: DataLoader) -> _Seconds:
    torch.manual_seed(0)
    began = time.perf_counter()
    model = Transformer()
    optimizer = torch.optim.AdamW(model.parameters(), 6e-3, fused=True)
    for step, batch in enumerate(loader):
        if step == _FIRST_STEPS:
            settled = time.perf_counter()
        elif step == _EARLY_STEPS:
            steady = time.perf_counter()
        loss_on(model, Batch(*batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return _Seconds(settled - began, steady - settled, time.perf_counter() - steady)

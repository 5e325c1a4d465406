"""Train a small transformer through injected bad batches, plain and guarded."""

import argparse
import contextlib
import math
import shlex
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from pymonitor import MonitoredOptimizer, StepRecord
from pymonitor.cli.demo_task import Batch, Transformer, load, loss_on
from pymonitor.cli.options import at_least
from pymonitor.records import is_notable

_LEARNING_RATE = 6e-3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--log-dir", type=Path, help="default: runs/demo-<date and time>")
    parser.add_argument("--steps", type=at_least(40), default=500, help="default: 500")


def run(options: argparse.Namespace) -> int:
    log_dir = options.log_dir or Path("runs", time.strftime("demo-%Y%m%d-%H%M%S"))
    (log_dir / "plain").mkdir(parents=True, exist_ok=True)
    batches, held_out, faults = load(options.steps)
    print("Training a character-level transformer on Python's documentation, twice.")
    print("Both runs get the same batches, three of them with an injected fault:")
    for step, fault in faults.items():
        print(f"  step {step}: {fault}")
    print(flush=True)

    records: list[StepRecord] = []
    with logging_redirect_tqdm(tqdm_class=tqdm):
        plain = _train_plain(batches, log_dir)
        guarded = _train_guarded(batches, log_dir, records.append)

    print(f"\nHeld-out loss, in nats a character (guessing scores {math.log(128):.2f}):")
    with torch.no_grad():
        print(f"  plain    {loss_on(plain, held_out):.3f}")
        print(f"  guarded  {loss_on(guarded, held_out):.3f}")
    print("\nWhat the guard did:")
    for line in _describe(records):
        print(f"  {line}")
    print(f"\nSee both runs' curves:\n  tensorboard --logdir {shlex.quote(str(log_dir))}")
    return 0


def _train_plain(batches: list[Batch], log_dir: Path) -> Transformer:
    from torch.utils.tensorboard import SummaryWriter

    model, optimizer = _start()
    with contextlib.closing(SummaryWriter(log_dir / "plain")) as writer:
        for step, loss in enumerate(_backward_passes(model, batches, "plain  ")):
            optimizer.step()
            optimizer.zero_grad()
            writer.add_scalar("pymonitor/loss", loss.item(), step)
    return model


def _train_guarded(
    batches: list[Batch], log_dir: Path, sink: Callable[[StepRecord], None]
) -> Transformer:
    model, inner = _start()
    with MonitoredOptimizer(inner, model, log_dir=log_dir / "guarded", sinks=[sink]) as optimizer:
        for loss in _backward_passes(model, batches, "guarded"):
            optimizer.step(loss=loss)
            optimizer.zero_grad()
    return model


def _start() -> tuple[Transformer, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = Transformer()
    return model, torch.optim.AdamW(model.parameters(), _LEARNING_RATE, fused=True)


def _backward_passes(model: Transformer, batches: list[Batch], label: str) -> Iterator[Tensor]:
    with tqdm(batches, desc=label, unit="step", mininterval=0.5) as bar:
        for batch in bar:
            loss = loss_on(model, batch)
            loss.backward()
            bar.set_postfix_str(f"loss {loss.item():.3f}", refresh=False)
            yield loss


def _describe(records: list[StepRecord]) -> Iterator[str]:
    for record in filter(is_notable, records):
        facts = f"loss {record.loss:.4g}, gradient norm {record.grad_norm:.4g}"
        verb = "skipped" if record.action == "skip" else "clipped"
        yield f"step {record.step}: {verb}, {record.reason} ({facts})"
    trimmed = sum(record.action == "clip" and not is_notable(record) for record in records)
    applied = sum(record.action == "apply" for record in records)
    if trimmed:
        yield f"{trimmed} steps with a norm a little above the usual were clipped"
    yield f"{applied} steps were left alone"

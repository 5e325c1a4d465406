"""`pymonitor demo`."""

import argparse
import contextlib
import math
import shlex
import time
from pathlib import Path

import torch
from tqdm import tqdm

from pymonitor import MonitoredOptimizer, Policy, track
from pymonitor.cli import report
from pymonitor.cli.demo_task import TokenBatch, Transformer, flip_bit, load, loss_on
from pymonitor.cli.info import describe_cuda
from pymonitor.cli.options import add_device, at_least
from pymonitor.diagnosis.names import Keys
from pymonitor.formats.own_files import own_path
from pymonitor.report.diagnose import make_report
from pymonitor.report.shared import INSTALL_EXTRA, can_draw_pages

_LEARNING_RATE = 6e-3
_BIT_FLIP_SHARE = 0.72  # of the way through the run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--log-dir", type=Path, help="default: runs/demo-<date and time>")
    parser.add_argument("--steps", type=at_least(40), default=500, help="default: 500")
    add_device(parser)


def run(options: argparse.Namespace) -> int:
    log_dir = options.log_dir or Path("runs", time.strftime("demo-%Y%m%d-%H%M%S"))
    (log_dir / "plain").mkdir(parents=True, exist_ok=True)
    batches, held_out, faults = load(options.steps)
    print("Training a character-level transformer on Python's documentation, twice.")
    if options.device.type == "cuda":
        print(f"The device is {describe_cuda(options.device)}.")
    flip_step = round(_BIT_FLIP_SHARE * options.steps)
    print("Both runs get the same batches, and the same four injected faults:")
    for step, fault in sorted({**faults, flip_step: "a bit flips in one weight"}.items()):
        print(f"  step {step}: {fault}")
    print(flush=True)

    print("Plain:", flush=True)
    plain = _train_plain(batches, flip_step, log_dir / "plain", options.device)
    print("\nGuarded:", flush=True)
    guarded = _train_guarded(batches, flip_step, log_dir / "guarded", options.device)

    print(f"\nHeld-out loss, in nats a character (guessing scores {math.log(128):.2f}):")
    with torch.no_grad():
        print(f"  plain    {loss_on(plain, held_out):.3f}")
        print(f"  guarded  {loss_on(guarded, held_out):.3f}")
    guarded_run = make_report(log_dir / "guarded", Keys())
    print(
        f"\nThe report, as `pymonitor report {shlex.quote(str(log_dir / 'guarded'))}` gives it:\n"
    )
    report.print_text(guarded_run)
    if can_draw_pages():
        page = own_path(log_dir / "report.html", report.PAGE_SIGNATURE)
        report.write_page(guarded_run, "The demo's guarded run", page)
        print(f"\nThe same with charts:\n  {page.absolute().as_uri()}")
    else:
        print(f"\nFor a page with charts, {INSTALL_EXTRA}.")
    print(f"Both runs' curves:\n  tensorboard --logdir {shlex.quote(str(log_dir))}")
    return 0


def _train_plain(
    batches: list[TokenBatch], flip_step: int, log_dir: Path, device: torch.device
) -> Transformer:
    from torch.utils.tensorboard import SummaryWriter

    model, optimizer = _start(device)
    with contextlib.closing(SummaryWriter(log_dir)) as writer:
        for step, batch in enumerate(
            bar := tqdm(batches, "epoch 0", unit="batch", mininterval=0.5)
        ):
            if step == flip_step:
                flip_bit(model)
            loss = loss_on(model, batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            writer.add_scalar("pymonitor/loss", loss.item(), step)
            bar.set_postfix_str(f"loss {loss.item():.4g}", refresh=False)
    return model


def _train_guarded(
    batches: list[TokenBatch], flip_step: int, log_dir: Path, device: torch.device
) -> Transformer:
    model, inner = _start(device)
    policy = Policy(on_divergence="rewind")
    with MonitoredOptimizer(inner, model, policy=policy, log_dir=log_dir) as optimizer:
        for step, batch in enumerate(track(batches, optimizer, save_incidents=True)):
            if step == flip_step:
                flip_bit(model)
            loss = loss_on(model, batch)
            loss.backward()
            optimizer.step(loss=loss)
            optimizer.zero_grad()
    return model


def _start(device: torch.device) -> tuple[Transformer, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = Transformer().to(device)
    return model, torch.optim.AdamW(model.parameters(), _LEARNING_RATE, fused=True)

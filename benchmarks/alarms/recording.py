"""Trains a scenario once, and keeps its logs, so that the detectors can be run again and again."""

import contextlib
import itertools
import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.guards.harness import Guard, Outcome, Scenario, Step, train
from benchmarks.guards.peers import PEERS
from pymonitor import MonitoredOptimizer, Policy, track

POLICIES = {"pymonitor": Policy(), "rewind": Policy(on_divergence="rewind")}


@dataclass(frozen=True)
class Recording:
    outcome: Outcome
    logs: list[Path]  # one for each optimizer


def record(scenario: Scenario, guard_name: str, seed: int, root: Path) -> Recording:
    """`guard_name` is one of `POLICIES`, which leaves a run's folder, or a peer's, a table."""
    folder = root / f"{scenario.__name__}-{guard_name}-{seed}"
    if not (saved := folder / "outcome.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        with contextlib.ExitStack() as stack:
            if guard_name in POLICIES:
                guard = _tracked(POLICIES[guard_name], folder, stack)
            else:
                guard = _tabulated(PEERS[guard_name], folder, stack)
            outcome = train(scenario, guard, seed)
        saved.write_text(json.dumps(asdict(outcome)))
    return Recording(Outcome(**json.loads(saved.read_text())), sorted(folder.glob("log-*")))


def _tracked(policy: Policy, folder: Path, stack: contextlib.ExitStack) -> Guard:
    numbers = itertools.count()

    def guard(model: nn.Module, optimizer: Optimizer) -> Step:
        log_dir = folder / f"log-{next(numbers)}"
        wrapper = MonitoredOptimizer(optimizer, model, policy=policy, log_dir=log_dir)
        stack.enter_context(wrapper)
        # The scenarios keep their batches to themselves. Empty ones still get the rate recorded.
        batches = iter(track((() for _ in itertools.count()), wrapper, progress=False))

        def step(loss: Tensor | None) -> None:
            next(batches)
            wrapper.step(loss=loss)

        return step

    return guard


def _tabulated(peer: Guard, folder: Path, stack: contextlib.ExitStack) -> Guard:
    numbers = itertools.count()

    def guard(model: nn.Module, optimizer: Optimizer) -> Step:
        table = stack.enter_context((folder / f"log-{next(numbers)}.csv").open("w"))
        print("step,loss,grad_norm", file=table)
        steps, peer_step = itertools.count(), peer(model, optimizer)
        parameters = [p for group in optimizer.param_groups for p in group["params"]]

        def step(loss: Tensor | None) -> None:
            norm = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
            print(
                next(steps), "" if loss is None else loss.item(), norm.item(), sep=",", file=table
            )
            peer_step(loss)

        return step

    return guard

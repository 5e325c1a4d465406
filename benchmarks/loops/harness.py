"""Runs a program, and gathers what the checks of the loop said of it."""

import contextlib
import os
import random
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import distributed

from pymonitor import Finding, MonitoredOptimizer, diagnose
from pymonitor.diagnosis.finding import FROM_LOOP
from pymonitor.diagnosis.live import LiveDiagnosis

CODES = (*FROM_LOOP, "lost_updates", "repeated_data", "replica_drift")
# A mistaken program ends this many steps after its mistake begins.
ALLOWED_STEPS = 20


class Watcher:
    """A program calls it in place of `MonitoredOptimizer`."""

    def __init__(self) -> None:
        self.monitors: list[MonitoredOptimizer] = []
        self._read: list[Finding] = []

    def __call__(self, optimizer: Any, model: torch.nn.Module) -> MonitoredOptimizer:
        self.monitors.append(MonitoredOptimizer(optimizer, model))
        return self.monitors[-1]

    def read(self, folder: str) -> None:
        """For a program that ran in other processes."""
        self._read += diagnose(folder)

    def findings(self) -> list[Finding]:
        for monitor in self.monitors:
            monitor.close()
        findings = self._read + [f for monitor in self.monitors for f in monitor.findings()]
        return [finding for finding in findings if finding.code in CODES]


class Program(NamedTuple):
    name: str
    train: Callable[[Watcher], object]
    code: str | None  # of its mistake
    names: str  # what the message must name
    is_slow: bool

    def warnings(self) -> list[Finding]:
        torch.manual_seed(0)
        random.seed(0)
        watcher = Watcher()
        # A warning that is taken back later has been logged all the same, so it counts.
        with warnings.catch_warnings(), mock.patch.object(LiveDiagnosis, "withdraw"):
            warnings.simplefilter("ignore")
            self.train(watcher)
        return [finding for finding in watcher.findings() if finding.severity != "info"]

    def is_caught_by(self, findings: list[Finding]) -> bool:
        return any(f.code == self.code and self.names in f.message for f in findings)


class Batch(list[Program]):
    def correct(self, train: Callable[[Watcher], object]) -> None:
        self.append(Program(train.__name__, train, None, "", False))

    def slow(self, train: Callable[[Watcher], object]) -> None:
        self.append(Program(train.__name__, train, None, "", True))

    def mistaken(self, code: str, names: str, is_slow: bool = False) -> Callable[[Any], None]:
        return lambda train: self.append(Program(train.__name__, train, code, names, is_slow))


# The first was written with the checks, and each of the others once they passed the one before.
FIRST, SECOND, THIRD, FOURTH = Batch(), Batch(), Batch(), Batch()


@contextlib.contextmanager
def process_group(folder: str, rank: int, ranks: int) -> Iterator[None]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=loopback):
        distributed.init_process_group(
            "gloo", f"file://{folder}/store", rank=rank, world_size=ranks
        )
        try:
            yield
        finally:
            distributed.destroy_process_group()


@contextlib.contextmanager
def one_rank() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, process_group(folder, 0, ranks=1):
        yield

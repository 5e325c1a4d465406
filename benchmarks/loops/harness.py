"""Runs a program, and gathers what the checks of the loop said of it."""

import contextlib
import functools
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
from pymonitor.diagnosis.live import LiveDiagnosis
from pymonitor.records import FROM_LOOP

CODES = (*FROM_LOOP, "lost_updates", "repeated_data", "replica_drift")
_ONSETS = {"": 0, "_from_step_5": 5, "_from_step_34": 34}  # the last is just after a look


class Wrappers:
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
    """A program that trains a small model, with one mistake or none.

    Attributes:
        name: Its function's.
        train: Takes what it is to call in place of `MonitoredOptimizer`.
        file: In programs/, which is the code of the check that it tests.
        names: What the finding's message must name. It is `None` for a correct program.
        held_out_in: The round of testing for which it was written, without having been run while
            the checks were made. It is 0 if it was written along with them. The checks were changed
            after each round, so only a program's first run was held out.
        is_slow: Whether it takes seconds.
        known_failure: Why the checks get it wrong, if they do. benchmarks/README.md names each.
    """

    name: str
    train: Callable[[Wrappers], object]
    file: str
    names: str | None = None
    held_out_in: int = 0
    is_slow: bool = False
    known_failure: str = ""

    @property
    def code(self) -> str | None:
        """Of its mistake."""
        return None if self.names is None else self.file

    def warnings(self) -> list[Finding]:
        torch.manual_seed(0)
        random.seed(0)
        wrappers = Wrappers()
        # A warning that is taken back later has been logged all the same, so it counts.
        with warnings.catch_warnings(), mock.patch.object(LiveDiagnosis, "withdraw"):
            warnings.simplefilter("ignore")
            self.train(wrappers)
        return [finding for finding in wrappers.findings() if finding.severity != "info"]

    def is_caught_by(self, findings: list[Finding]) -> bool:
        return any(f.code == self.code and self.names in f.message for f in findings)


PROGRAMS: list[Program] = []


def file_of(train: Callable[..., object]) -> str:
    return train.__module__.rpartition(".")[2]


def correct(**tags: Any) -> Callable[[Any], None]:
    return _registering(**tags)


def _registering(**tags: Any) -> Callable[[Any], None]:
    return lambda train: PROGRAMS.append(Program(train.__name__, train, file_of(train), **tags))


def mistaken(names: str, **tags: Any) -> Callable[[Any], None]:
    return _registering(names=names, **tags)


def mistaken_early_and_late(names: str) -> Callable[[Any], None]:
    """Makes three programs of one that takes the step at which its mistake begins."""

    def register(train: Any) -> None:
        for suffix, onset in _ONSETS.items():
            from_onset = functools.partial(train, onset=onset)
            PROGRAMS.append(Program(train.__name__ + suffix, from_onset, file_of(train), names))

    return register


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

"""The runs on which two commits are compared. Each is recorded once, and then kept."""

import contextlib
import functools
import logging
import random
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.alarms.recording import record
from benchmarks.findings import long_runs
from benchmarks.guards.catalogue import SETS
from benchmarks.loops import harness as loops
from benchmarks.rewind.catalogue import DYING
from pymonitor import MonitoredOptimizer

SEED = 2
# The dying runs are many and alike, so one in this many is taken, by a hash of its name.
_DYING_ONE_IN = 3


def scenarios(root: Path) -> Iterator[Path]:
    """These are shared with benchmarks.alarms."""
    for members in SETS.values():
        for scenario in (*members.healthy, *members.faulty):
            guards = ("pymonitor", "none") if scenario in members.faulty else ("pymonitor",)
            for guard in guards:
                yield from record(scenario, guard, SEED, root / "alarms").logs


def dying(root: Path) -> Iterator[Path]:
    for name, run in DYING["shaping"].items():
        if zlib.crc32(name.encode()) % _DYING_ONE_IN:
            continue
        scenario: Any = functools.partial(run.train)
        scenario.__name__ = name
        for guard in ("pymonitor", "rewind"):
            yield from record(scenario, guard, SEED, root / "corpus/dying").logs


def loop_cases(root: Path) -> Iterator[Path]:
    for program in loops.PROGRAMS:
        if program.code and not program.is_slow:
            folder = root / "corpus/loops" / program.name
            _make_once(folder, functools.partial(_record_loop, program))
            yield from sorted(folder.iterdir())


def long(root: Path) -> Iterator[Path]:
    for name, script in long_runs.SCRIPTS.items():
        _make_once(
            folder := root / "corpus/long" / name, functools.partial(long_runs.write, script)
        )
        yield folder


PARTS = {"scenarios": scenarios, "dying": dying, "loops": loop_cases, "long": long}


def logs(root: Path, parts: list[str]) -> list[Path]:
    torch.set_num_threads(1)
    logging.getLogger("pymonitor").setLevel(logging.CRITICAL)
    return [log for part in parts for log in PARTS[part](root)]


def _make_once(folder: Path, make: Callable[[Path], None]) -> None:
    """A recording that was interrupted does not count."""
    if not folder.exists():
        shutil.rmtree(draft := folder.with_suffix(".partial"), ignore_errors=True)
        draft.mkdir(parents=True)
        make(draft)
        draft.rename(folder)


def _record_loop(program: loops.Program, folder: Path) -> None:
    torch.manual_seed(0)
    random.seed(0)
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore")

        def wrap(optimizer: Any, model: torch.nn.Module) -> MonitoredOptimizer:
            log_dir = folder / f"log-{len(list(folder.iterdir()))}"
            return stack.enter_context(MonitoredOptimizer(optimizer, model, log_dir=log_dir))

        program.train(wrap)  # type: ignore[arg-type]

"""`pymonitor bench`."""

import argparse
import functools
import itertools
import json
import logging
from collections.abc import Iterator
from dataclasses import asdict

import torch
from tqdm import tqdm

from pymonitor.cli import bench_overhead
from pymonitor.cli.bench_cases import CASES, OURS, Benchmark, measuring, stepping
from pymonitor.cli.bench_results import (
    CLIPPED_STEP,
    PASS,
    STEP,
    Figures,
    Overhead,
    Result,
    bandwidths_of,
    tables,
    targets_of,
)
from pymonitor.cli.bench_timing import Spread, finish, interleave
from pymonitor.cli.info import describe_cuda, describe_machine
from pymonitor.cli.options import add_device, at_least

_BENCHMARKS: dict[str, Benchmark] = {
    PASS: measuring,
    STEP: stepping,
    "tracked step": functools.partial(stepping, tracks=True),
    CLIPPED_STEP: functools.partial(stepping, clips=True),
}
# One call of a tracked step would be mostly the start and end of its epoch.
_WITH_OVERHEADS = (PASS, STEP, CLIPPED_STEP)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument(
        "--case", action="append", choices=CASES, help="run only this case; may be repeated"
    )
    parser.add_argument(
        "--rounds", type=at_least(2), default=9, help="samples of each contender (default: 9)"
    )


def run(options: argparse.Namespace) -> int:
    # Gradients that never change look like trouble.
    logging.getLogger("pymonitor.findings").setLevel(logging.CRITICAL)
    figures = _measure(options.case or list(CASES), options.device, options.rounds)
    machine = describe_machine()
    on_cpu = f"{machine['instruction set']}, {machine['cpu']}"
    machine["device"] = describe_cuda(options.device) if options.device.type == "cuda" else on_cpu
    if options.json:
        print(json.dumps({"machine": machine, **asdict(figures)}, indent=2))
    else:
        print(f"torch {machine['torch']}, {machine['device']}")
        print(tables(figures))
    return 0


def _measure(cases: list[str], device: torch.device, rounds: int) -> Figures:
    figures = Figures()
    plan = [(benchmark, case) for benchmark in _BENCHMARKS for case in cases]
    for benchmark, case in tqdm(plan, desc="bench", leave=False, disable=None):
        with _BENCHMARKS[benchmark](CASES[case], device) as contenders:
            figures.results += _compare(benchmark, case, interleave(contenders, rounds, device))
            if device.type == "cuda" and benchmark in _WITH_OVERHEADS:
                for name, contender in contenders.items():
                    host_us = 1e6 * bench_overhead.host_seconds(contender, 4 * rounds, device)
                    syncs = bench_overhead.syncs(contender, device)
                    figures.overheads.append(Overhead(benchmark, case, name, host_us, syncs))
    # Last, because launches stay slower once the profiler has run.
    _add_launches(figures.overheads, device)
    figures.bandwidths = bandwidths_of(figures.results)
    figures.targets = targets_of(figures.results, figures.overheads)
    return figures


def _compare(benchmark: str, case: str, samples: dict[str, list[float]]) -> Iterator[Result]:
    ours = samples.pop(OURS)
    for peer, theirs in samples.items():
        ratio = Spread.of([their / our for their, our in zip(theirs, ours, strict=True)])
        our_ms, peer_ms = (1000 * Spread.of(times).median for times in (ours, theirs))
        yield Result(benchmark, case, peer, our_ms, peer_ms, ratio)


def _add_launches(overheads: list[Overhead], device: torch.device) -> None:
    for (benchmark, case), rows in itertools.groupby(overheads, lambda o: (o.benchmark, o.case)):
        with _BENCHMARKS[benchmark](CASES[case], device) as contenders:
            for row in rows:
                finish(contenders[row.contender](3))  # the first steps do more than the rest
                row.launches = bench_overhead.count_launches(contenders[row.contender], device)

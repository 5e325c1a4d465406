"""Time pymonitor beside what it replaces, on this machine."""

import argparse
import functools
import json
import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import torch
from tqdm import tqdm

from pymonitor.cli.bench_cases import CASES, OURS, Benchmark, measuring, stepping
from pymonitor.cli.bench_timing import Spread, interleave
from pymonitor.cli.info import describe_cuda, describe_machine
from pymonitor.cli.options import at_least

_BENCHMARKS: dict[str, Benchmark] = {
    "grad_stats": measuring,
    "step": stepping,
    "tracked step": functools.partial(stepping, tracks=True),
    "clipped step": functools.partial(stepping, clips=True),
}


@dataclass(frozen=True)
class Result:
    benchmark: str
    case: str
    peer: str
    our_ms: float
    peer_ms: float
    ratio: Spread  # their time over ours, round by round


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=_usable_device, default="cpu", help="cpu or cuda[:N]")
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
    results = list(_measure(options.case or list(CASES), options.device, options.rounds))
    machine = describe_machine()
    on_cpu = f"{machine['instruction set']}, {machine['cpu']}"
    machine["device"] = describe_cuda(options.device) if options.device.type == "cuda" else on_cpu
    if options.json:
        print(json.dumps({"machine": machine, "results": list(map(asdict, results))}, indent=2))
    else:
        print(f"torch {machine['torch']}, {machine['device']}")
        print(_table(results))
    return 0


def _usable_device(text: str) -> torch.device:
    if text == "cpu":
        return torch.device(text)
    cards = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if (card := "cuda:0" if text == "cuda" else text) not in cards:
        raise argparse.ArgumentTypeError(f"torch sees only {', '.join(['cpu', *cards])}")
    return torch.device(card)


def _measure(cases: list[str], device: torch.device, rounds: int) -> Iterator[Result]:
    plan = [(benchmark, case) for benchmark in _BENCHMARKS for case in cases]
    for benchmark, case in tqdm(plan, desc="bench", leave=False, disable=None):
        with _BENCHMARKS[benchmark](CASES[case], device) as contenders:
            samples = interleave(contenders, rounds, device)
        ours = samples.pop(OURS)
        for peer, theirs in samples.items():
            ratio = Spread.of([their / our for their, our in zip(theirs, ours, strict=True)])
            our_ms, peer_ms = (1000 * Spread.of(times).median for times in (ours, theirs))
            yield Result(benchmark, case, peer, our_ms, peer_ms, ratio)


def _table(results: list[Result]) -> str:
    lines = [
        f"{'benchmark':<13} {'case':<10} {'against':<23} {'ours ms':>9} {'theirs ms':>10}"
        "  their time over ours: median (quartiles)"
    ]
    for row in results:
        lines.append(
            f"{row.benchmark:<13} {row.case:<10} {row.peer:<23} {row.our_ms:9.3f} "
            f"{row.peer_ms:10.3f}  {row.ratio.median:6.2f}x "
            f"({row.ratio.low:.2f} to {row.ratio.high:.2f})"
        )
    return "\n".join(lines)

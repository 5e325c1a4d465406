"""Prints the rewind's figures, for benchmarks/README.md."""

import argparse
import logging
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.guards.options import positive
from benchmarks.guards.results import Results
from benchmarks.rewind import cost, rescue
from benchmarks.rewind.catalogue import DYING, HEALTHY


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["dying", "healthy", "cost"])
    parser.add_argument("--sets", nargs="+", choices=list(DYING), default=list(DYING))
    parser.add_argument("--scenarios", nargs="+", metavar="NAME", help="only these")
    parser.add_argument("--seeds", type=positive, default=5, help="how many (%(default)s)")
    parser.add_argument(
        "--results",
        type=Path,
        default=Path("build/rewind.jsonl"),
        help="the file to resume (%(default)s)",
    )
    parser.add_argument("--redo", action="store_true", help="train the rewound runs again")
    return parser.parse_args()


def tables(arguments: argparse.Namespace) -> Iterator[str]:
    def is_chosen(name: str) -> bool:
        return arguments.scenarios is None or name in arguments.scenarios

    torch.set_num_threads(1)
    trainings = rescue.Trainings(Results(arguments.results, arguments.seeds), arguments.redo)
    for members in arguments.sets:
        yield f"### The {members} set"
        if arguments.part == "dying":
            dying = {name: run for name, run in DYING[members].items() if is_chosen(name)}
            yield from rescue.dying_table(trainings, dying)
        else:
            healthy = [run for run in HEALTHY[members] if is_chosen(run.__name__)]
            yield from rescue.healthy_table(trainings, healthy)


if __name__ == "__main__":
    logging.getLogger("pymonitor").setLevel(logging.CRITICAL)
    options = parse_arguments()
    for text in cost.lines() if options.part == "cost" else tables(options):
        print(text, end="\n\n", flush=True)

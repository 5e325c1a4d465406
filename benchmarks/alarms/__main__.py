"""Counts false alarms on healthy runs and misses on lost ones, for benchmarks/README.md."""

import argparse
import logging
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.alarms.recording import record
from benchmarks.alarms.tally import Alarms, alarms_of, print_table
from benchmarks.guards.catalogue import SCENARIOS, SETS, ScenarioSet


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="*", type=Path, help="further logs, of healthy runs")
    parser.add_argument("--lost", nargs="+", type=Path, default=[], help="logs of lost runs")
    parser.add_argument("--sets", nargs="*", choices=list(SETS), default=list(SETS))
    parser.add_argument(
        "--scenarios", nargs="+", choices=list(SCENARIOS), default=list(SCENARIOS), metavar="NAME"
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[2, 3], help="(%(default)s)")
    parser.add_argument(
        "--runs",
        type=Path,
        default=Path("build/alarms"),
        help="where runs are kept, so that each is trained only once (%(default)s)",
    )
    return parser.parse_args()


def healthy_runs(members: ScenarioSet, seeds: list[int], root: Path) -> Iterator[Alarms]:
    for scenario in members.healthy:
        for seed in seeds:
            logs = record(scenario, "pymonitor", seed, root).logs
            yield alarms_of(f"{scenario.__name__}, seed {seed}", logs)


def lost_runs(members: ScenarioSet, seeds: list[int], root: Path) -> Iterator[Alarms]:
    """Those that end twice as badly as their clean twin, or as under clipping if they have none."""
    for fault, twin in members.faulty.items():
        for seed in seeds:
            sound = record(twin or fault, "none" if twin else "clip+skip", seed, root).outcome
            for guard in ("none", "pymonitor"):
                run = record(fault, guard, seed, root)
                if not run.outcome.metric <= sound.metric + abs(sound.metric):
                    yield alarms_of(f"{fault.__name__} under {guard}, seed {seed}", run.logs)


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(1)
    logging.getLogger("pymonitor").setLevel(logging.CRITICAL)
    healthy, lost = {}, {}
    for name in arguments.sets:
        members = SETS[name].only(arguments.scenarios)
        healthy[f"The {name} set"] = list(healthy_runs(members, arguments.seeds, arguments.runs))
        lost[f"The {name} set"] = list(lost_runs(members, arguments.seeds, arguments.runs))
    healthy["Logs"] = [alarms_of(path.name, [path]) for path in arguments.logs]
    lost["Logs"] = [alarms_of(path.name, [path]) for path in arguments.lost]
    print_table(healthy, are_healthy=True)
    print_table(lost, are_healthy=False)


if __name__ == "__main__":
    main()

"""Prints the comparison in benchmarks/README.md. Run it with `make compare`."""

import argparse
import logging

import torch

from benchmarks.guards import options
from benchmarks.guards.catalogue import SCENARIOS, SETS, ScenarioSet
from benchmarks.guards.peers import PEERS
from benchmarks.guards.report import Report, applies_to_healthy
from benchmarks.guards.results import Results


def parse_arguments() -> argparse.Namespace:
    parser = options.make_parser(
        __doc__,
        scenarios=list(SCENARIOS),
        guards=list(options.GUARDS),
        seeds=5,
        results="build/guards.jsonl",
    )
    parser.add_argument("--sets", nargs="+", choices=list(SETS), default=list(SETS))
    parser.add_argument("--only", choices=["healthy", "faulty"])
    parser.add_argument(
        "--judge", help="the guard that gets the verdicts (the first given that is not a peer)"
    )
    parser.add_argument("--describe", action="store_true", help="describe each row, not name it")
    return parser.parse_args()


def chosen(members: ScenarioSet, arguments: argparse.Namespace) -> ScenarioSet:
    named = members.only(arguments.scenarios)
    return ScenarioSet(
        healthy=() if arguments.only == "faulty" else named.healthy,
        faulty={} if arguments.only == "healthy" else named.faulty,
    )


def train_set(members: ScenarioSet, guard_name: str, results: Results, *, redo: bool) -> None:
    scenarios = [*(members.healthy if applies_to_healthy(guard_name) else ()), *members.faulty]
    if guard_name == "none":
        scenarios += filter(None, members.faulty.values())
    guard = options.find_guard(guard_name)
    for scenario in dict.fromkeys(scenarios):
        results.complete(scenario.__name__, scenario, guard_name, guard, redo=redo)


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(1)
    logging.getLogger("pymonitor").setLevel(logging.CRITICAL)
    results = Results(arguments.results, arguments.seeds)
    sets = {name: chosen(SETS[name], arguments) for name in arguments.sets}
    for guard in arguments.guards:
        for members in sets.values():
            train_set(members, guard, results, redo=options.should_redo(arguments, guard))

    judged = arguments.judge or next((g for g in arguments.guards if g not in PEERS), "pymonitor")
    guards = list(dict.fromkeys([*options.GUARDS, *arguments.guards, judged]))
    print(
        f"Medians of {arguments.seeds} seeds, with the best and worst seed in brackets. "
        "Lower is better, and bold marks harm to a healthy run."
    )
    for name, members in sets.items():
        report = Report(results, members, guards, judged, arguments.describe)
        print(f"\n### The {name} set\n")
        print("\n\n".join(report.tables()) or "No scenarios.", end="\n\n")
        for line in report.totals():
            print(f"- {line}")


if __name__ == "__main__":
    main()

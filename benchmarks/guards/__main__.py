"""Prints the comparison in docs/guard.md. Run it with `make compare`."""

import logging
import math
import statistics
from collections.abc import Callable

import torch

from benchmarks.guards.peers import GUARDS
from benchmarks.guards.scenarios import FAULTY, HEALTHY, Scenario
from benchmarks.guards.training import train

SEEDS = range(5)


def row(scenario: Callable[[], Scenario]) -> list[str]:
    outcomes = {name: [train(scenario, g, seed) for seed in SEEDS] for name, g in GUARDS.items()}
    metrics = {
        name: [math.inf if math.isnan(run.metric) else run.metric for run in runs]
        for name, runs in outcomes.items()
    }
    medians = {name: statistics.median(values) for name, values in metrics.items()}
    peers = [name for name in GUARDS if name != "pymonitor"]
    rival, margin = ("none", 0.05) if scenario in HEALTHY else (min(peers, key=medians.get), 0.1)
    limit = max(medians[rival] + margin * abs(medians[rival]), *metrics[rival])
    is_met = (
        medians["pymonitor"] <= limit
        and all(map(math.isfinite, metrics["pymonitor"]))
        and not any(run.clean_steps_skipped for run in outcomes["pymonitor"])
    )
    figures = ["NaN" if math.isinf(value) else f"{value:.3g}" for value in medians.values()]
    return [scenario.__doc__, *figures, "met" if is_met else "**missed**"]


def main() -> None:
    torch.set_num_threads(1)
    logging.getLogger("pymonitor").setLevel(logging.ERROR)
    for title, scenarios in (("Healthy or shifting", HEALTHY), ("Faulty", FAULTY)):
        print(f"\n| {' | '.join([title, *GUARDS, 'Target'])} |\n|{'---|' * (len(GUARDS) + 2)}")
        for scenario in scenarios:
            print(f"| {' | '.join(row(scenario))} |", flush=True)


main()

"""Trains each run under each guard, and compares how it ends with how it should have."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn
from torch.optim import Optimizer

from benchmarks.guards import markdown, targets
from benchmarks.guards.harness import Guard, Outcome, Scenario, Step
from benchmarks.guards.ours import default_policy, monitored
from benchmarks.guards.peers import PEERS
from benchmarks.guards.results import Results
from benchmarks.rewind.mishaps import Dying
from pymonitor import Policy

SAVED_WITHIN = 1.25


def rewinding(model: nn.Module, optimizer: Optimizer) -> Step:
    return monitored(model, optimizer, Policy(on_divergence="rewind"))


def raising(model: nn.Module, optimizer: Optimizer) -> Step:
    return monitored(model, optimizer, Policy(on_divergence="raise"))


GUARDS: dict[str, Guard] = {
    "none": PEERS["none"],
    "clip+skip": PEERS["clip+skip"],
    "default": default_policy,
    "rewind": rewinding,
}


@dataclass(frozen=True)
class Trainings:
    results: Results
    redo: bool  # the runs under on_divergence

    def of(self, name: str, scenario: Scenario, guard: str) -> list[Outcome]:
        redo = self.redo and guard in ("rewind", "raise")
        self.results.complete(name, scenario, guard, GUARDS.get(guard, raising), redo=redo)
        return self.results.of(name, guard)


def dying_table(trainings: Trainings, runs: dict[str, Dying]) -> Iterator[str]:
    """Each cell is a median over that of the healthy twin."""
    rows, saved = [], dict.fromkeys(GUARDS, 0)
    for name, run in runs.items():
        twin = targets.median(trainings.of(f"{name} twin", run.twin, "none"))
        ratios = {g: targets.median(trainings.of(name, run.train, g)) / twin for g in GUARDS}
        for guard, ratio in ratios.items():
            saved[guard] += ratio <= SAVED_WITHIN
        rows.append([run.description, *map(markdown.figure, ratios.values())])
    total = [f"Within {SAVED_WITHIN}, of {len(runs)}", *map(str, saved.values())]
    yield markdown.table(["Dying run", *GUARDS], [*rows, total])


def healthy_table(trainings: Trainings, runs: list[Scenario]) -> Iterator[str]:
    """Only the runs that the rewind changed get a row."""
    rows, worse = [], dict.fromkeys(GUARDS, 0)
    for run in runs:
        outcomes = {guard: trainings.of(run.__name__, run, guard) for guard in GUARDS}
        unguarded = targets.median(outcomes["none"])
        for guard in GUARDS:
            worse[guard] += _change(outcomes[guard], unguarded) > targets.HEALTHY_MARGIN
        if not targets.is_bit_identical(outcomes["rewind"], outcomes["default"]):
            rows.append([str(run.__doc__).rstrip("."), *map(markdown.median, outcomes.values())])
    total = [f"Over 5% worse than with no guard, of {len(runs)}", *map(str, worse.values())]
    yield markdown.table(["Healthy run", *GUARDS], [*rows, total])
    yield f"The other {len(runs) - len(rows)} are bit-identical to the default's on every seed."
    ended = {
        run.__name__: sum(
            math.isnan(seed.metric) for seed in trainings.of(run.__name__, run, "raise")
        )
        for run in runs
    }
    names = ", ".join(f"{name} on {seeds}" for name, seeds in ended.items() if seeds)
    yield f'Seeds that on_divergence="raise" ended: {names or "none"}.'


def _change(outcomes: list[Outcome], reference: float) -> float:
    difference = targets.median(outcomes) - reference
    return difference / abs(reference) if reference else float(difference > 0)

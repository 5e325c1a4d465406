"""Every scenario, in two sets that are reported apart."""

from dataclasses import dataclass

from benchmarks.guards import held_out
from benchmarks.guards.harness import Scenario
from benchmarks.guards.scenarios import (
    assorted,
    domains,
    everyday,
    faults,
    generative,
    instabilities,
    mishaps,
    objectives,
    optimizers,
    ordinary,
    outliers,
    phases,
    rare_events,
    reinforcement,
    shards,
    tails,
    units,
    upheavals,
)


@dataclass(frozen=True)
class ScenarioSet:
    """Results are filed by a scenario's name, which must be unique across the sets."""

    healthy: tuple[Scenario, ...]
    faulty: dict[Scenario, Scenario | None]  # each with its clean twin, if it has one

    def only(self, names: list[str]) -> "ScenarioSet":
        return ScenarioSet(
            tuple(scenario for scenario in self.healthy if scenario.__name__ in names),
            {fault: twin for fault, twin in self.faulty.items() if fault.__name__ in names},
        )


SETS = {
    # These were written after the rule was finished, by a model that had not seen it.
    "held_out": ScenarioSet(held_out.HEALTHY, held_out.FAULTY),
    # The rule was developed on these, so they flatter it.
    "shaping": ScenarioSet(
        healthy=(
            *everyday.HEALTHY,
            *optimizers.HEALTHY,
            *rare_events.HEALTHY,
            *reinforcement.HEALTHY,
            *phases.HEALTHY,
            *generative.HEALTHY,
            *objectives.HEALTHY,
            *domains.HEALTHY,
            *units.HEALTHY,
            *tails.HEALTHY,
            *upheavals.HEALTHY,
            *ordinary.HEALTHY,
            *shards.HEALTHY,
            *outliers.HEALTHY,
            *assorted.HEALTHY,
        ),
        faulty=faults.FAULTY
        | mishaps.FAULTY
        | shards.FAULTY
        | outliers.FAULTY
        | instabilities.FAULTY
        | assorted.FAULTY,
    ),
}

SCENARIOS: dict[str, Scenario] = {
    scenario.__name__: scenario
    for members in SETS.values()
    for scenario in (*members.healthy, *members.faulty)
}

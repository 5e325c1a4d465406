"""Every scenario, in two sets that are reported apart. See Note [Held-out cases]."""

from dataclasses import dataclass

from benchmarks.guards import faulty, healthy
from benchmarks.guards.case import IS_HELD_OUT, cases_in
from benchmarks.guards.harness import Scenario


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
    name: ScenarioSet(
        tuple(case.scenario for case in cases_in(healthy, is_held_out=is_held_out)),
        {case.scenario: case.twin for case in cases_in(faulty, is_held_out=is_held_out)},
    )
    for name, is_held_out in IS_HELD_OUT.items()
}

SCENARIOS: dict[str, Scenario] = {
    scenario.__name__: scenario
    for members in SETS.values()
    for scenario in (*members.healthy, *members.faulty)
}

"""Healthy and faulty runs of many kinds, with models and data of their own."""

from benchmarks.guards.harness import Scenario
from benchmarks.guards.scenarios.assorted import (
    corruption,
    extremes,
    likelihoods,
    recurrences,
    supervised,
    unlabelled,
)

HEALTHY: tuple[Scenario, ...] = (*supervised.HEALTHY, *unlabelled.HEALTHY, *extremes.HEALTHY)
FAULTY: dict[Scenario, Scenario | None] = {
    **corruption.FAULTY,
    **likelihoods.FAULTY,
    **recurrences.FAULTY,
}

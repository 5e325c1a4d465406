"""Held-out scenarios, written blind to the rule and sized under "none" and "clip+skip" alone."""

from benchmarks.guards.harness import Scenario
from benchmarks.guards.held_out import bad_data, blow_ups, label_free, labelled

HEALTHY: tuple[Scenario, ...] = (*labelled.HEALTHY, *label_free.HEALTHY)
FAULTY: dict[Scenario, Scenario | None] = bad_data.FAULTY | blow_ups.FAULTY

"""Held-out runs, written blind to the rule and sized with no guard alone."""

from benchmarks.guards.harness import Scenario
from benchmarks.rewind.held_out import policies, shifts
from benchmarks.rewind.held_out.dying import DYING

SHIFTS: tuple[Scenario, ...] = (*policies.SHIFTS, *shifts.SHIFTS)

__all__ = ["DYING", "SHIFTS"]

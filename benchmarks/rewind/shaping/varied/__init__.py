"""Runs with other architectures, optimizers and data than the rest of the set."""

from benchmarks.rewind.shaping.varied.dying import DYING
from benchmarks.rewind.shaping.varied.shifts import SHIFTS

__all__ = ["DYING", "SHIFTS"]

"""Held-out runs, chosen by how they end with no guard and under the default policy alone."""

from benchmarks.rewind.fresh.dying import DYING
from benchmarks.rewind.fresh.shifts import SHIFTS

__all__ = ["DYING", "SHIFTS"]

"""Runs that were written without reading or running the rewind, to judge it on."""

from benchmarks.rewind.fresh.dying import DYING
from benchmarks.rewind.fresh.shifts import SHIFTS

__all__ = ["DYING", "SHIFTS"]

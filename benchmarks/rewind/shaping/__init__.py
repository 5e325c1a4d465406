"""The runs on which the rewind was developed, so they flatter it."""

from benchmarks.rewind.shaping import dying_architectures, dying_simple
from benchmarks.rewind.shaping.shifts import SHIFTS

DYING = dying_simple.DYING | dying_architectures.DYING

__all__ = ["DYING", "SHIFTS"]

"""The runs on which the rewind was developed, so they flatter it."""

from benchmarks.rewind.shaping import dying_architectures, dying_simple, episodes, shifts

DYING = dying_simple.DYING | dying_architectures.DYING
SHIFTS = (*shifts.SHIFTS, *episodes.EPISODES)

"""The runs on which the rewind was developed, so they flatter it."""

from benchmarks.rewind.shaping import (
    dying_architectures,
    dying_simple,
    dying_transformers,
    episodes,
    shifts,
    varied,
)

DYING = dying_simple.DYING | dying_architectures.DYING | dying_transformers.DYING | varied.DYING
SHIFTS = (*shifts.SHIFTS, *episodes.EPISODES, *varied.SHIFTS)

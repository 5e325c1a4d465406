"""One step's look at the weights. csrc/bindings/weights.cpp reads these fields by their names."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pymonitor import _native
from pymonitor.backends.weight_stats import WeightContext
from pymonitor.model.weights import readable


class WeightCheck:
    """See Note [Count sketch].

    Attributes:
        stats: A WeightStats of csrc/core/weight_checks.h for each parameter. Only these and
            `context` outlast the step.
    """

    stats: Tensor
    scratch: Tensor | None

    def __init__(self, schedule: _native.WeightSchedule, context: WeightContext) -> None:
        self.schedule, self.context = schedule, context
        self.release()

    def load(
        self, weights: list[Tensor | None], gradients: Sequence[Tensor | None], device: torch.device
    ) -> None:
        """Called before the update, and again, with no gradients, after it."""
        self.weights = readable(weights)
        self.gradients = readable([*gradients] or [None] * len(weights))
        self.is_after_update = self.scratch is not None
        if not self.is_after_update:
            self.first_tiles = _native.first_tiles(self.weights)
            self.scratch, self.stats = (
                torch.empty(words, dtype=torch.float64, device=device)
                for words in (
                    _native.scratch_words(self.weights),
                    len(weights) * _native.WEIGHT_STATS_WORDS,
                )
            )

    def release(self) -> None:
        """Safe once the kernels are queued: the memory is reused only later on their stream."""
        self.scratch = None
        self.weights = self.gradients = readable([])

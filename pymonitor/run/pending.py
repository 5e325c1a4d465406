"""What the program has done towards an optimizer's coming step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pymonitor import ops
from pymonitor.backends.measurement import Measurement
from pymonitor.backends.scalars import Scalar
from pymonitor.capture.losses import LossSum, Stamp
from pymonitor.capture.passes import Fetched
from pymonitor.model.parameters import Parameters
from pymonitor.run.loaders import Loaders, trim
from pymonitor.run.master_copies import MasterCopies


class GradientStats(NamedTuple):
    """The gradients as they were at some time, such as before the program clipped them."""

    rows: list[int]  # of the parameters that had one
    stats: ops.GradStats

    @classmethod
    def of(cls, parameters: Parameters) -> "GradientStats | None":
        gradients = parameters.gradients()
        rows = [row for row, gradient in enumerate(gradients) if gradient is not None]
        stats = ops.grad_stats([gradient for gradient in gradients if gradient is not None])
        return cls(rows, stats) if rows else None

    def put_into(self, measured: Measurement, with_norms: bool) -> None:
        rows: Any = slice(len(self.rows))
        if self.rows[-1] >= len(self.rows):
            rows = torch.tensor(self.rows, device="cpu").to(
                measured.norms.device, non_blocking=True
            )
        measured.nonfinite[rows] = self.stats.nonfinite.to(measured.nonfinite)
        if with_norms:
            before, after = self.stats.norms.to(measured.norms), measured.norms[rows]
            # A NaN may have spread from another optimizer's gradients, and it will be applied.
            measured.norms[rows] = after.where(after.isnan() & before.isfinite().all(), before)


class PendingStep(LossSum):
    """The batches, the clipping and the unscaling go wherever their losses go."""

    def __init__(self, parameters: Parameters) -> None:
        self._last_batch = self._last_batch_stepped = 0
        self.has_scaler = False
        self.copies = MasterCopies()
        super().__init__(parameters)

    @property
    def steps_copies(self) -> bool:
        """Whether the program fills the gradients itself. See Note [Master copies]."""
        is_indirect = self.is_fed_indirectly and not self.parameters.has_dtensors
        return is_indirect and self.passes > 0 and self.has_gradients()

    def end_step(self) -> None:
        self._last_batch_stepped = self._last_batch
        super().end_step()

    def clear(self) -> None:
        super().clear()
        self._last_batch = self._last_batch_stepped
        self.batches: list[Fetched] = []
        self.loss_scale: Scalar | None = None  # once a scaler has unscaled the gradients
        self._unclipped: GradientStats | None = None
        self._stamps_when_clipped: list[Stamp] = []

    def take_batches(self, loaders: Loaders) -> None:
        if not (current := loaders.current):
            return
        if current[-1].number > self._last_batch:
            self._last_batch = current[-1].number
            self.batches += current
            if len(self.batches) > 1:
                trim(self.batches)
        elif not self.batches and loaders.may_reuse:
            self.batches.append(current[-1]._replace(wait=0.0))

    def before_clip(self, clipped: Sequence[Tensor]) -> bool:
        """Whether any of these gradients is about to be clipped."""
        self.parameters.refresh()
        if self.parameters.name_of.keys().isdisjoint(clipped):
            return False
        if self.unclipped() is None:
            self._unclipped = GradientStats.of(self.parameters)
        return True

    def after_clip(self) -> None:
        self._stamps_when_clipped = self.stamps()
        self.accept_edits()

    def note_unscaling(self, scale: Scalar) -> None:
        self.loss_scale, self._unclipped = scale, None

    def unclipped(self) -> GradientStats | None:
        """`None` if the program has changed the gradients since, as by removing a NaN."""
        if self._unclipped and self.stamps() != self._stamps_when_clipped:
            self._unclipped = None
        return self._unclipped

    def has_gradients(self) -> bool:
        return any(gradient is not None for gradient in self.parameters.gradients())

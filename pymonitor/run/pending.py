"""What the program has done towards an optimizer's coming step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from pymonitor import ops
from pymonitor.backends.measurement import Measurement
from pymonitor.backends.scalars import Scalar, capture_loss, is_loss
from pymonitor.model.parameters import Parameters
from pymonitor.run.loaders import Fetched, Loaders, trim
from pymonitor.torch_internals import gradients_of_subclasses, version_of

# Tells a gradient from any other, and from itself after a write.
_Stamp = tuple[int, int] | None


class Loss(NamedTuple):
    value: Scalar | None  # `None` if the backward pass began at something other than a number
    tensor: Tensor | None  # with its graph


def loss_of(tensors: Any, seeds: Any) -> Loss:
    """From the first two arguments of `torch.autograd.backward`."""
    roots = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
    if not isinstance(seeds, list | tuple):
        seeds = [seeds] * len(roots)
    if not (roots and all(map(is_loss, roots))):
        return Loss(None, None)
    total: Scalar = 0.0
    for index, (root, seed) in enumerate(zip(roots, seeds, strict=True)):
        value = capture_loss(root) if seed is None else capture_loss(root) * capture_loss(seed)
        total = total + value if index else value
    return Loss(total, roots[0])


class Unclipped(NamedTuple):
    """The gradients as they were before the program clipped them."""

    rows: list[int]  # of the parameters that had one
    stats: ops.GradStats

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


class PendingStep:
    """A loss belongs to an optimizer if its backward pass wrote to that optimizer's gradients, and
    for as long as those are not cleared. That holds however a program orders its calls."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.parameters = Parameters(optimizer, None)
        self._last_batch = self._last_batch_stepped = 0
        self._has_been_reached = self.has_scaler = False
        self.dropped = 0  # how often gradients were cleared with no step
        self.clear()

    @property
    def is_fed_indirectly(self) -> bool:
        """FSDP accumulates elsewhere, and master weights are given their gradients by hand."""
        return self.parameters.has_dtensors or not self._has_been_reached

    def end_step(self) -> None:
        self._last_batch_stepped, self.dropped = self._last_batch, 0
        self.clear()

    def clear(self) -> None:
        self._last_batch = self._last_batch_stepped
        self.losses: list[Scalar | None] = []
        self.latest_loss: Tensor | None = None
        self.batches: list[Fetched] = []
        self.loss_scale: Scalar | None = None  # once a scaler has unscaled the gradients
        self._unclipped: Unclipped | None = None
        self._stamps_when_clipped: list[_Stamp] = []
        self._witness: tuple[Tensor, _Stamp] | None = None

    def before_backward(self) -> list[_Stamp]:
        if self._witness and _stamp(self._witness[0].grad) != self._witness[1]:
            self.dropped += 1
            self.clear()
        self.parameters.refresh()
        return self._stamps()

    def was_reached(self, before: list[_Stamp]) -> bool:
        """If so, a gradient that was written to is the witness of any later clearing."""
        for param, stamp in zip(self.parameters.tensors, before, strict=False):
            if (now := _stamp(param.grad)) != stamp:
                if self.is_fed_indirectly and not self.parameters.has_dtensors:
                    self.clear()
                self._witness, self._has_been_reached = (param, now), True
                return True
        return False

    def add(self, loss: Loss) -> None:
        self.losses.append(loss.value)
        if len(self.losses) > 1:
            self.losses = [self.total_loss()]
        self.latest_loss = loss.tensor

    def total_loss(self) -> Scalar | None:
        known = [loss for loss in self.losses if loss is not None]
        return sum(known[1:], known[0]) if known and len(known) == len(self.losses) else None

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
            gradients = self.parameters.gradients()
            rows = [row for row, gradient in enumerate(gradients) if gradient is not None]
            stats = ops.grad_stats([gradient for gradient in gradients if gradient is not None])
            self._unclipped = Unclipped(rows, stats) if rows else None
        return True

    def after_clip(self) -> None:
        self._stamps_when_clipped = self._stamps()
        if self._witness:
            self._witness = self._witness[0], _stamp(self._witness[0].grad)

    def note_unscaling(self, scale: Scalar) -> None:
        self.loss_scale, self._unclipped = scale, None

    def unclipped(self) -> Unclipped | None:
        """`None` if the program has changed the gradients since, as by removing a NaN."""
        if self._unclipped and self._stamps() != self._stamps_when_clipped:
            self._unclipped = None
        return self._unclipped

    def _stamps(self) -> list[_Stamp]:
        gradients = gradients_of_subclasses(self.parameters.tensors)
        return [None if g is None else (id(g), version_of(g)) for g in gradients]


def _stamp(gradient: Tensor | None) -> _Stamp:
    return None if gradient is None else (id(gradient), version_of(gradient))

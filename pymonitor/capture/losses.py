"""Finds a step's loss where the program does not give it.

A loss belongs to an optimizer if its backward pass wrote to that optimizer's gradients, and for as
long as those are not cleared. That holds however a program orders its calls.
"""

from collections.abc import Iterable
from typing import Any, Generic, TypeVar

from torch import Tensor

from pymonitor.backends.scalars import Scalar, capture_loss, is_loss
from pymonitor.model import shards
from pymonitor.model.parameters import Parameters
from pymonitor.torch_internals import gradients_of_subclasses, version_of

# Tells a gradient from any other, and from itself after a write.
Stamp = tuple[int, int] | None


class LossSum:
    """One optimizer's losses since its last step.

    Attributes:
        passes: How many backward passes they came from.
        total: `None` if there was none, or if one began at something other than a number.
        dropped: How often the gradients have been cleared with no step.
    """

    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters
        self.dropped = 0
        self._has_been_reached = False
        self.clear()

    @property
    def is_fed_indirectly(self) -> bool:
        """FSDP accumulates elsewhere, and master weights are given their gradients by hand."""
        return self.parameters.has_dtensors or not self._has_been_reached

    def clear(self) -> None:
        self.passes = 0
        self.total: Scalar | None = None
        # A parameter that a pass has reached, whose gradient then shows any clearing.
        self._probe: tuple[Tensor, Stamp] | None = None

    def end_step(self) -> None:
        self.dropped = 0
        self.clear()

    def add(self, loss: Scalar | None) -> None:
        if not self.passes:
            self.total = loss
        elif self.total is not None:
            self.total = None if loss is None else self.total + loss
        self.passes += 1

    def accept_edits(self) -> None:
        """What has been done to the gradients since the last pass was no clearing."""
        if self._probe and (gradient := self._probe[0].grad) is not None:
            self._probe = self._probe[0], _stamp(gradient)

    def stamps(self) -> list[Stamp]:
        gradients = gradients_of_subclasses(self.parameters.tensors)
        return [None if g is None else (id(g), version_of(g)) for g in gradients]

    def before_backward(self) -> list[Stamp]:
        if self._probe and _stamp(gradient := self._probe[0].grad) != self._probe[1]:
            self._follow_change(None if gradient is None else shards.local(gradient))
        self.parameters.refresh()
        return self.stamps()

    def was_reached(self, before: list[Stamp]) -> bool:
        for param, stamp in zip(self.parameters.tensors, before, strict=False):
            if (now := _stamp(param.grad)) != stamp:
                if self.is_fed_indirectly and not self.parameters.has_dtensors:
                    self.clear()
                self._probe, self._has_been_reached = (param, now), True
                return True
        return False

    def _follow_change(self, gradient: Tensor | None) -> None:
        """The program has cleared the gradients, or only edited them, as by clipping."""
        if gradient is None or gradient.is_sparse or (gradient.is_cpu and not gradient.any()):
            self.dropped += 1
            self.clear()
        elif not gradient.is_cpu:  # only the device knows which
            self.dropped += 1
            if isinstance(self.total, Tensor):
                self.total = self.total.where(gradient.any().to(self.total.device), 0)


_Sum = TypeVar("_Sum", bound=LossSum)


class BackwardPass(Generic[_Sum]):
    """Make it just before the pass."""

    def __init__(self, sums: Iterable[_Sum]) -> None:
        self._stamps = [(each, each.before_backward()) for each in sums]

    def add_to_owners(self, loss: Scalar | None) -> list[_Sum]:
        """Call it just after the pass. Returns the sums that the loss belongs to."""
        reached = [each for each, before in self._stamps if each.was_reached(before)]
        owners = reached or [each for each, _ in self._stamps if each.is_fed_indirectly]
        for each in owners:
            each.add(loss)
        return owners


def loss_of(tensors: Any, seeds: Any) -> Scalar | None:
    """From the first two arguments of `torch.autograd.backward`."""
    roots = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
    if not isinstance(seeds, list | tuple):
        seeds = [seeds] * len(roots)
    if not (roots and all(map(is_loss, roots))):
        return None
    first, *others = (
        capture_loss(root) if seed is None else capture_loss(root) * capture_loss(seed)
        for root, seed in zip(roots, seeds, strict=True)
    )
    return sum(others, first)


def _stamp(gradient: Tensor | None) -> Stamp:
    return None if gradient is None else (id(gradient), version_of(gradient))

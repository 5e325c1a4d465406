"""What was decided about a step, wherever the decision is."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Verdict(Protocol):
    @property
    def known(self) -> "HostVerdict | None":
        """The verdict, if it has been read."""

    @property
    def is_notable(self) -> bool | None:
        """`None` while the host does not know. Asking is never a wait."""

    def read(self) -> "HostVerdict":
        """Waits for the device."""

    def save_or_restore(self, live: list[Tensor], saved: list[Tensor]) -> None:
        """Restores running statistics if the verdict says so, and saves them otherwise."""


class HostVerdict(NamedTuple):
    skips: bool
    divisor: float  # of the gradients, to unscale and clip them
    restores_statistics: bool
    halts: bool
    is_notable: bool

    @property
    def known(self) -> "HostVerdict":
        return self

    def read(self) -> "HostVerdict":
        return self

    def save_or_restore(self, live: list[Tensor], saved: list[Tensor]) -> None:
        # Through .data, so that a backward pass still to come finds its tensors' versions.
        live = [tensor.data for tensor in live]
        torch._foreach_copy_(*((live, saved) if self.restores_statistics else (saved, live)))

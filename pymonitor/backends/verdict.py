"""What was decided about a step, wherever the decision is."""

from itertools import compress
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pymonitor.model.buffers import repair

_BEGIN, _TAKE_BACK = 1, 2  # JumpAction in csrc/core/jumps.h


class Verdict(Protocol):
    @property
    def known(self) -> "HostVerdict | None":
        """The verdict, if it has been read."""

    @property
    def is_notable(self) -> bool | None:
        """`None` while the host does not know. Asking is never a wait."""

    def read(self) -> "HostVerdict":
        """Waits for the device."""

    def save_or_restore(
        self, live: list[Tensor], saved: list[Tensor], earlier: list[Tensor]
    ) -> None:
        """Restores running statistics if the verdict says so, and saves them otherwise."""

    def can_reach(self, tensor: Tensor) -> bool:
        """Whether `repair_and_save` can take this tensor with no wait."""

    def repair_and_save(
        self, live: list[Tensor], saved: list[Tensor | None], due: list[bool]
    ) -> None:
        """Repairs other buffers if the step is skipped, and then saves those that are due.

        One that has no copy is never due.
        """


class HostVerdict(NamedTuple):
    skips: bool
    divisor: float  # of the gradients, to unscale and clip them
    restores_statistics: bool
    halts: bool
    is_notable: bool
    jump_action: int = 0

    @property
    def known(self) -> "HostVerdict":
        return self

    def read(self) -> "HostVerdict":
        return self

    def save_or_restore(
        self, live: list[Tensor], saved: list[Tensor], earlier: list[Tensor]
    ) -> None:
        # Through .data, so that a backward pass still to come finds its tensors' versions.
        live = [tensor.data for tensor in live]
        if self.jump_action == _BEGIN:
            torch._foreach_copy_(earlier, saved)
        elif self.jump_action == _TAKE_BACK:
            torch._foreach_copy_(live, earlier)
        torch._foreach_copy_(*((live, saved) if self.restores_statistics else (saved, live)))

    def can_reach(self, tensor: Tensor) -> bool:
        return True

    def repair_and_save(
        self, live: list[Tensor], saved: list[Tensor | None], due: list[bool]
    ) -> None:
        for buffer, copy in zip(live, saved, strict=True) if self.skips else ():
            repair(buffer, copy)
        if copies := [copy for copy in compress(saved, due) if copy is not None]:
            with torch.no_grad():
                torch._foreach_copy_(copies, list(compress(live, due)))

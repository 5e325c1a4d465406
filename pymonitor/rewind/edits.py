"""When the program itself has changed the weights, as far as torch's version counters show."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pymonitor import torch_internals
from pymonitor.model import shards

# An edit of the weights this many steps before a rise is taken for its cause.
_REACH = 4


class Edits:
    def __init__(self) -> None:
        self._versions: list[int] | None = None
        self._latest = self._latest_sudden = -2
        self._edited_at: dict[Tensor, int] = {}
        self._are_nonzero: dict[Tensor, Tensor] = {}  # after the latest sudden edit, on the device

    def note_end_of_step(self, weights: Sequence[Tensor]) -> None:
        self._versions = list(map(torch_internals.version_of, weights))

    def forget_versions(self) -> None:
        self._versions = None

    @torch.no_grad()
    def note_start_of_step(self, weights: Sequence[Tensor], step: int) -> None:
        before, self._versions = self._versions, None
        versions = list(map(torch_internals.version_of, weights))
        if before is None or before == versions:
            return
        edited = [w for w, now, old in zip(weights, versions, before, strict=True) if now != old]
        self._edited_at.update(dict.fromkeys(edited, step))
        # An edit after every step, such as a constraint, explains nothing.
        if self._latest < step - 1:
            self._latest_sudden = step
            self._are_nonzero = {weight: shards.local(weight).any() for weight in edited}
        self._latest = step

    def may_explain(self, began: int) -> bool:
        return self._latest_sudden >= max(began - _REACH, 0)

    def is_meant(self, weight: Tensor, since: int, began: int) -> bool:
        """Whether the program has put values into it. Zeros that raise the loss are a slip."""
        step = self._edited_at.get(weight, -1)
        came_with_rise = step == self._latest_sudden and self.may_explain(began)
        return step >= since and (not came_with_rise or bool(self._are_nonzero[weight]))

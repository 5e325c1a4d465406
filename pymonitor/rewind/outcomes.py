"""How the host learns what became of each step, without stalling a device."""

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from pymonitor import _native
from pymonitor.backends import devices

# With this many later steps queued, waiting for one never leaves a device idle. Since it is
# fixed, every rank acts on the same step.
LAG = 4


class _Outcome(NamedTuple):
    state: Tensor  # on the host
    rate: float
    slope: float | None
    arrival: "torch.cuda.Event | None"


class Outcomes:
    def __init__(self) -> None:
        self._waiting: deque[_Outcome] = deque()
        self._buffers: deque[Tensor] = deque()

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, state: Tensor, rate: float, slope: float | None) -> None:
        if devices.is_host(state.device):
            self._waiting.append(_Outcome(state.clone(), rate, slope, None))
            return
        with devices.make_current(state.device), torch.inference_mode(False):
            if not self._buffers:
                words = devices.pinned_zeros((LAG + 1) * _native.GUARD_STATE_WORDS)
                self._buffers.extend(words.chunk(LAG + 1))
            self._buffers.rotate()
            copied = self._buffers[0].copy_(state, non_blocking=True)
            self._waiting.append(_Outcome(copied, rate, slope, devices.record_event(state.device)))

    def take(self) -> tuple[Tensor, float, float | None]:
        """The oldest step's state, the learning rate that it used, and its slope."""
        state, rate, slope, arrival = self._waiting.popleft()
        if arrival is not None:
            arrival.synchronize()
        return state, rate, slope

    def clear(self) -> None:
        self._waiting.clear()

"""Measures and decides with the state on the host."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from pymonitor import _native, torch_backend
from pymonitor.tensors import Scalar


class HostJudge:
    def __init__(self, state: Tensor) -> None:
        self.state = state
        self.norms = self.nonfinite = torch.empty(0, device="cpu")
        self._size = -1

    def measure(self, views: _native.TensorList, scalars: Sequence[Scalar]) -> Sequence[float]:
        """Fills `norms` and `nonfinite`, and returns `scalars` as numbers from the same read."""
        if len(views) != self._size:
            self._size = len(views)
            with torch.inference_mode(False):
                self.norms = torch.empty(self._size, dtype=torch.float64, device="cpu")
                self.nonfinite = torch.empty(self._size, dtype=torch.int64, device="cpu")
        if views.on_host:
            threads = torch.get_num_threads()
            _native.measure_on_host(views, threads, self.norms, self.nonfinite, None)
            return torch_backend.read(scalars) if scalars else ()
        norms, counts, values = torch_backend.measure(views.tensors, scalars)
        self.norms.numpy()[:], self.nonfinite.numpy()[:] = norms, counts
        return values

    def decide(
        self, policy: _native.Policy, loss: float | None, note: int, ring: _native.Ring
    ) -> tuple[bool, float, bool]:
        """Returns whether to skip, the clip coefficient, and whether the run must halt."""
        return _native.judge_on_host(
            self.state, policy, self.norms, self.nonfinite, loss, note, time.time(), ring
        )

"""Makes the stages of a pipeline skip together, though each measures only its own parameters.

Ranks are stages for as long as every one of them both sends and receives floating-point tensors
between its steps, as activations and their gradients. Ranks that train apart do not.
"""

import functools
import math
import os
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from pymonitor.backends import devices
from pymonitor.backends.measurement import Measurement, OtherStages
from pymonitor.backends.scalars import Scalar
from pymonitor.distributed.collectives import TorchCollective
from pymonitor.model.running_stats import ROWS_A_LAYER
from pymonitor.run.barrier import PATIENCE_SECONDS, StepBarrier

# The methods of a process group that every point-to-point call ends in, and their directions.
DIRECTIONS = {"send": "out", "recv": "in", "recv_anysource": "in"}
_transfers: Counter[str] = Counter()


def counting(method: Callable[..., Any], direction: str) -> Callable[..., Any]:
    @functools.wraps(method)
    def transfer(group: Any, *args: Any, **kwargs: Any) -> Any:
        work = method(group, *args, **kwargs)
        tensors = args[0] if args else kwargs["tensors"]
        _transfers[direction] += any(tensor.is_floating_point() for tensor in tensors)
        return work

    return transfer


class Traffic:
    """This rank's transfers from now on."""

    def __init__(self) -> None:
        self._seen = _transfers.copy()

    def has_gone_both_ways(self) -> bool:
        """Since the last call."""
        seen, self._seen = self._seen, _transfers.copy()
        return all(self._seen[way] > seen[way] for way in DIRECTIONS.values())


class Stages:
    def __init__(self, device: torch.device) -> None:
        """Every rank makes one on the same step."""
        self._collective = TorchCollective(dist.group.WORLD, device)  # type: ignore[arg-type]
        # A fresh key, since torchrun keeps its store when it restarts a job.
        key = torch.tensor(int.from_bytes(os.urandom(5), "big"), device=devices.HOST)
        with devices.waits_allowed(device):
            self._collective.add_up(key)
        group = self._collective.group
        self._barrier = StepBarrier(
            group.get_group_store(), group.size(), str(int(key)), PATIENCE_SECONDS[True]
        )
        self._traffic: Traffic | None = None

    def are_together(self, dropped: int, is_device_done: Callable[[], bool]) -> bool:
        """Every rank gets the same answer. Do not ask again after a `False`."""
        if self._traffic is None:
            self._traffic = Traffic()
        elif not self._traffic.has_gone_both_ways():
            self._barrier.leave()
            return False
        return self._barrier.are_all_here(dropped, is_device_done)

    def add_up(self, measured: Measurement) -> None:
        """Adds to the step's inputs whatever makes any stage skip it. No rank sends a NaN."""
        inputs, rows, norms = measured.inputs, measured.rows, measured.norms
        layers = norms[rows.running_stats.start : rows.running_stats.stop].view(-1, ROWS_A_LAYER)
        is_sound = layers.isfinite()
        loss, overflowed = (_on(norms, value) for value in (inputs.loss, inputs.found_inf))
        faults = torch.stack(
            [
                ~(loss > -math.inf),  # a NaN sets this and the next
                ~(loss < math.inf),
                ~norms[rows.gradients.start : rows.gradients.stop].isfinite().all(),
                (is_sound[:, 2:4].all(1) & ~is_sound[:, :2].all(1)).any(),
                overflowed != 0,
            ]
        ).double()
        self._collective.add_up(faults)
        below, above, gradient, statistics, overflow = faults.where(faults == 0, math.inf)
        inputs.found_inf = overflow
        inputs.other_stages = OtherStages(above - below, gradient, statistics)


def _on(place: Tensor, value: Scalar | None) -> Tensor:
    return value.reshape(()) if isinstance(value, Tensor) else place.new_full((), value or 0.0)

"""The message by which several ranks reach one verdict."""

import math
import socket
import zlib
from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from pymonitor import _native
from pymonitor.backends import devices
from pymonitor.backends.base import Backend
from pymonitor.backends.measurement import Exchange, Measurement
from pymonitor.distributed import replicas
from pymonitor.distributed.collectives import (
    Collective,
    is_horovod,
)
from pymonitor.distributed.inputs import InputWatch
from pymonitor.distributed.ranks import Ranks
from pymonitor.model import shards
from pymonitor.model.naming import find_ddp
from pymonitor.model.table import MeasuredModel, Rows


class ManyRanks(Ranks):
    def __init__(
        self,
        collective: Collective,
        optimizer: Optimizer,
        model: MeasuredModel,
        has_same_weights: bool = False,
    ) -> None:
        self._collective, self._optimizer, self._model = collective, optimizer, model
        # DDP and Horovod see to it that the ranks begin alike.
        self._has_same_weights = (
            has_same_weights or is_horovod(optimizer) or find_ddp(model.module) is not None
        )
        self._is_replicated: Sequence[bool] = ()
        is_data_parallel = replicas.is_data_parallel(model, len(collective.members))
        self._inputs = InputWatch(model.module if is_data_parallel else None)
        self.group, self.is_leader = collective.group, collective.rank == 0
        self.leader = collective.members[0]
        self._exchange_is_for: object = None
        self._shapes_agreed: object = None
        self._exchanges: list[Exchange] = []  # a captured graph may still hold an old one's address

    def add_up(self, measured: Measurement, backend: Backend) -> None:
        measured.exchange = self._exchange_for(measured.rows, backend.device)
        inputs = measured.inputs
        inputs.fingerprint = self._inputs.take(backend.device, inputs.is_captured)
        backend.pack(measured)
        self._collective.add_up(measured.exchange.message)

    def on_any_rank(self, flags: list[bool]) -> list[bool]:
        return [count > 0 for count in self._add_up_on_host(flags)]

    def mean_of(self, number: float) -> float:
        # A job may be set to abort on a NaN in any collective.
        share = number / len(self._collective.members) if math.isfinite(number) else 0.0
        return self._add_up_on_host([share])[0]

    def count_on_this_machine(self) -> int:
        machine, ranks = zlib.crc32(socket.gethostname().encode()), len(self._collective.members)
        own_place = [machine * (rank == self._collective.rank) for rank in range(ranks)]
        return self._add_up_on_host(own_place).count(machine)

    def from_leader(self, numbers: Sequence[int]) -> list[int]:
        return list(map(int, self._add_up_on_host([n if self.is_leader else 0 for n in numbers])))

    def replicated(self, rows: Rows, device: torch.device) -> Sequence[bool]:
        self._exchange_for(rows, device)
        return self._is_replicated

    def obstacle(self, device: torch.device) -> str | None:
        return self._collective.obstacle(device)

    def _exchange_for(self, rows: Rows, device: torch.device) -> Exchange:
        layers = len(rows.layer_names)
        purpose = rows.parameter_names, layers, device, self._model.parameters.has_dtensors
        if purpose != self._exchange_is_for:
            self._exchanges.append(self._new_exchange(layers, device))
            self._exchange_is_for = purpose
        return self._exchanges[-1]

    def _new_exchange(self, layers: int, device: torch.device) -> Exchange:
        params, members = self._model.parameters.tensors, self._collective.members
        if not devices.is_host(device) and devices.is_capturing():
            raise RuntimeError("the ranks have not met yet: take one step before capturing")
        shapes = [tuple(param.shape) for param in params], layers
        if shapes != self._shapes_agreed:
            self._check_agreement(shapes)
            self._shapes_agreed = shapes
        words = _native.message_words(len(params), layers, len(members))
        copies, contrasts = self._count_replicas()
        self._is_replicated = list(map(bool, contrasts))
        with torch.inference_mode(False), devices.waits_allowed(device):
            return Exchange(
                message=torch.zeros(words, dtype=torch.float64, device=device),
                replicas=torch.tensor(copies, dtype=torch.float64, device=device),
                contrasts=torch.tensor(contrasts, dtype=torch.float64, device=device),
                rank=self._collective.rank,
                members=members,
            )

    def _count_replicas(self) -> tuple[list[float], list[float]]:
        """Each parameter's `replicas` and `contrasts`, as an `Exchange` has them."""
        params, members = self._model.parameters.tensors, self._collective.members
        copies = [len(members) / shards.count_shards(param) for param in params]
        rank = self._collective.rank
        return copies, replicas.contrasts(self._optimizer, self._model, members, rank)

    def _check_agreement(self, shapes: object) -> None:
        """Messages of different lengths would hang. So would a check that only some ranks fail."""
        parameters = self._model.parameters
        sampled = [] if self._has_same_weights or parameters.has_dtensors else parameters.tensors
        with devices.waits_allowed(parameters.device):
            sample = [param.detach().flatten()[:4].tolist() for param in sampled]
        counts = self._add_up_on_host([*_fingerprint(shapes), *_fingerprint(sample)])
        disputed = [count not in (0, len(self._collective.members)) for count in counts]
        if any(disputed):
            raise ValueError(
                "the ranks of process_group hold "
                + ("different parameters" if any(disputed[:32]) else "different weights")
                + ", so they are neither replicas nor DTensor shards of one model. pymonitor "
                "cannot measure across pipeline stages, experts or shards in plain tensors: pass "
                'the group of this rank\'s replicas, or "local"'
            )

    def _add_up_on_host(self, numbers: Sequence[float]) -> list[float]:
        """It waits for the device, so it is for the first step and for trouble."""
        sums = torch.tensor(numbers, dtype=torch.float64, device=devices.HOST)
        with devices.waits_allowed(self._model.parameters.device):
            self._collective.add_up(sums)
        return sums.tolist()


def _fingerprint(value: object) -> list[bool]:
    checksum = zlib.crc32(repr(value).encode())
    return [bool(checksum >> bit & 1) for bit in range(32)]

"""This process's part in a step that several ranks judge together. Alone, it does nothing."""

import contextlib
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from pymonitor import _native, devices, shards
from pymonitor.guard import layouts
from pymonitor.guard.layouts import GroupChoice as GroupChoice
from pymonitor.guard.ranks import HorovodRanks, Ranks, TorchRanks, is_horovod, job_rank
from pymonitor.guard.roster import Roster
from pymonitor.naming import Model
from pymonitor.step import Exchange


class Team:
    def __init__(self, optimizer: Optimizer, model: Model | None, choice: GroupChoice) -> None:
        layouts.check_choice(choice)
        self._optimizer: Any = optimizer
        self._model = model
        self._is_horovod = is_horovod(optimizer)
        self._exchange: Exchange | None = None
        self._exchange_is_for: object = None
        self._shapes_agreed: object = None
        self._ever_used: list[Exchange] = []  # a captured graph may still hold their addresses
        self.choice = choice
        self.group: Any = None
        self.ranks: Ranks | None = None
        self.members: Sequence[int] = ()
        self.mask_words = 0
        self.has_joined = False

    @property
    def job_rank(self) -> int:
        return job_rank(self._optimizer)

    @property
    def is_leader(self) -> bool:
        """Whether this rank speaks for its group."""
        if self.has_joined:
            return self.ranks is None or self.ranks.rank == 0
        return self.choice == "local" or self.job_rank == 0

    def portable_choice(self) -> str | None:
        """What a pickle can say of the group. Any but the whole job has to be inferred again."""
        if self.choice == "local":
            return "local"
        ddp = layouts.find_ddp(self._model)
        group = self.group or self.choice or (ddp and ddp.process_group)
        return "world" if group and group is torch.distributed.group.WORLD else None

    def join(self, roster: Roster) -> None:
        """Finds the other ranks. Not before a step, since trainers wrap and shard models late."""
        if self._is_horovod and self.choice != "local":
            self.ranks = HorovodRanks(self._optimizer)
        else:
            self.group = layouts.find_group(self._optimizer, self._model, roster, self.choice)
            self.ranks = None if self.group is None else TorchRanks(self.group, roster.device)
        self.members = self.ranks.members if self.ranks else ()
        self.mask_words = _native.mask_words(len(self.members))
        self.has_joined = True

    def gradients(self, roster: Roster) -> list[Tensor | None]:
        """This rank's share of the gradients, once they are reduced."""
        if self._is_horovod:
            self._optimizer.synchronize()
        return roster.gradients()

    def step_optimizer(self) -> Any:
        if not self._is_horovod:
            return self._optimizer.step()
        with self._optimizer.skip_synchronize():  # the gradients are reduced already
            return self._optimizer.step()

    def obstacle(self, device: torch.device) -> str | None:
        if self._is_horovod:
            return "Horovod waits for its collectives on the host"
        return self.ranks.obstacle(device) if self.ranks else None

    def exchange(self, roster: Roster, layers: int, device: torch.device) -> Exchange | None:
        if self.ranks is None:
            return None
        if self._exchange_is_for != (roster.names, layers, device, roster.has_dtensors):
            self._exchange = self._new_exchange(self.ranks, roster, layers, device)
            self._exchange_is_for = roster.names, layers, device, roster.has_dtensors
            self._ever_used.append(self._exchange)
        return self._exchange

    def add_up(self, tensor: Tensor) -> None:
        assert self.ranks is not None
        self.ranks.add_up(tensor)

    def masks(self) -> list[float]:
        """Those of the latest message."""
        return self._exchange.message[: self.mask_words].tolist() if self._exchange else []

    def on_any_rank(self, flags: list[bool]) -> list[bool]:
        return [count > 0 for count in self._count(flags)] if self.ranks else flags

    def _new_exchange(
        self, ranks: Ranks, roster: Roster, layers: int, device: torch.device
    ) -> Exchange:
        size = len(ranks.members)
        if not devices.is_host(device) and devices.is_capturing():
            raise RuntimeError("the ranks have not met yet: take one step before capturing")
        shapes = [tuple(param.shape) for param in roster.params], layers
        if shapes != self._shapes_agreed:
            self._check_agreement(roster, shapes)
            self._shapes_agreed = shapes
        words = _native.message_words(len(roster.params), layers, size)
        replicas = [size / shards.count_shards(param) for param in roster.params]
        with torch.inference_mode(False), _waits_allowed(device):
            return Exchange(
                torch.zeros(words, dtype=torch.float64, device=device),
                torch.tensor(replicas, dtype=torch.float64, device=device),
                ranks.rank,
                size,
            )

    def _check_agreement(self, roster: Roster, shapes: object) -> None:
        """Messages of different lengths would hang. So would a check that only some ranks fail."""
        is_on_trust = not (self._is_horovod or roster.has_dtensors or layouts.find_ddp(self._model))
        with _waits_allowed(roster.device):
            sample = [p.detach().flatten()[:4].tolist() for p in roster.params if is_on_trust]
            counts = self._count([*_fingerprint(shapes), *_fingerprint(sample)])
        disputed = [count not in (0, len(self.members)) for count in counts]
        if any(disputed):
            raise ValueError(
                "the ranks of process_group hold "
                + ("different parameters" if any(disputed[:32]) else "different weights")
                + ", so they are neither replicas nor DTensor shards of one model. pymonitor "
                "cannot measure across pipeline stages, experts or shards in plain tensors: pass "
                'the group of this rank\'s replicas, or "local"'
            )

    def _count(self, flags: list[bool]) -> list[float]:
        counts = torch.tensor(flags, dtype=torch.float64, device=devices.HOST)
        self.add_up(counts)
        return counts.tolist()


def _fingerprint(value: object) -> list[bool]:
    checksum = zlib.crc32(repr(value).encode())
    return [bool(checksum >> bit & 1) for bit in range(32)]


def _waits_allowed(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return devices.waits_allowed() if devices.is_cuda(device) else contextlib.nullcontext()

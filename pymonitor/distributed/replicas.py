"""Which ranks should hold the same weights, and which should get different samples."""

import sys
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from pymonitor.model import shards
from pymonitor.model.naming import find_ddp
from pymonitor.model.optimizer_list import members_of
from pymonitor.model.table import MeasuredModel


def contrasts(
    optimizer: Optimizer, model: MeasuredModel, members: Sequence[int], rank: int
) -> list[float]:
    """See Exchange in csrc/core/survey.h. The first replica is set against the mean of the others.

    It is 0 for a parameter that has no replicas, or whose replicas are meant to differ.
    """
    params = model.parameters.tensors
    kinds = {kind.__name__ for member in members_of(optimizer) for kind in member.__class__.__mro__}
    if "PostLocalSGDOptimizer" in kinds:
        return [0.0] * len(params)
    ignored = set()
    if ddp := find_ddp(model.module):
        named = ddp.module.named_parameters()
        ignored = {id(param) for name, param in named if name in ddp.parameters_to_ignore}
    return [0.0 if id(p) in ignored else _contrast(p, members, rank) for p in params]


def _contrast(param: Any, members: Sequence[int], rank: int) -> float:
    replicas = len(members) // shards.count_shards(param)
    is_first = rank == 0
    if replicas > 1 and shards.is_dtensor(param):
        mesh = param.device_mesh
        if (place := mesh.get_coordinate()) is None:
            return 0.0
        placed = zip(param.placements, place, strict=True)
        is_first = members[0] in mesh.mesh.flatten().tolist() and not any(
            index for placement, index in placed if placement.is_replicate()
        )
    return 0.0 if replicas < 2 else 1.0 if is_first else -1 / (replicas - 1)


def is_data_parallel(model: MeasuredModel, ranks: int) -> bool:
    """False if there may be tensor parallelism, whose ranks are meant to get the same samples."""
    sharded: list[Any] = list(filter(shards.is_dtensor, model.parameters.tensors))
    if not sharded:
        return True
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if not (
        fsdp and any(isinstance(module, fsdp.FSDPModule) for _, module in model.named_modules())
    ):
        return False
    return all(
        param.device_mesh.size() == ranks
        and param.placements[-1].is_shard()
        and all(placement.is_replicate() for placement in param.placements[:-1])
        for param in sharded
    )

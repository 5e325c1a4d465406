"""Works out which ranks share a model, and refuses the layouts that would be measured wrongly."""

from typing import Any, Literal, Union

from torch import distributed as dist
from torch.optim import Optimizer

from pymonitor import torch_internals
from pymonitor.compat import deepspeed
from pymonitor.distributed.collectives import (
    Collective,
    HorovodCollective,
    TorchCollective,
    is_horovod,
    world_size,
)
from pymonitor.distributed.ranks import Ranks
from pymonitor.model.naming import Model, find_ddp
from pymonitor.model.optimizer_list import members_of
from pymonitor.model.parameters import Parameters
from pymonitor.model.table import MeasuredModel

# A Union, because a torch built without torch.distributed has no such class.
GroupChoice = Union["dist.ProcessGroup", Literal["local"], None]

CHOICES = (
    "Pass process_group=torch.distributed.group.WORLD (or another group) if the ranks train one "
    'model together, so that they skip together, or process_group="local" if each trains its own'
)


def check_choice(choice: object) -> None:
    if isinstance(choice, str) and choice != "local":
        raise ValueError(f'process_group must be a process group or "local", not {choice!r}')
    is_group = dist.is_available() and isinstance(choice, dist.ProcessGroup)
    if not (choice is None or isinstance(choice, str) or is_group):
        raise TypeError(
            'process_group must be a process group that this rank belongs to, or "local", '
            f"not {choice!r}"
        )


def portable_choice(choice: GroupChoice, found: Any, model: Model | None) -> str | None:
    """What a pickle can say of the group. Any but the whole job has to be inferred again."""
    if choice == "local":
        return "local"
    ddp = find_ddp(model)
    group = found or choice or (ddp and ddp.process_group)
    return "world" if group and group is dist.group.WORLD else None


def restore_choice(portable: str | None) -> GroupChoice:
    """The reverse of `portable_choice`."""
    if portable == "world":
        return dist.group.WORLD
    return "local" if portable else None


def find_ranks(
    current: Ranks, optimizer: Optimizer, model: MeasuredModel, choice: GroupChoice
) -> Ranks:
    """Ranks that have met stay as they are, since a second meeting needs all of them."""
    if deepspeed.is_stepping():
        raise NotImplementedError(deepspeed.REFUSAL)
    collective: Collective
    if is_horovod(optimizer) and choice != "local":
        collective = HorovodCollective(optimizer)
    elif (group := find_group(optimizer, model.module, model.parameters, choice)) is None:
        return Ranks()
    else:
        collective = TorchCollective(group, model.parameters.device)
    if collective.group is current.group:
        return current
    from pymonitor.distributed.many_ranks import ManyRanks

    return ManyRanks(collective, optimizer, model)


def find_group(
    optimizer: Optimizer, model: Model | None, parameters: Parameters, choice: GroupChoice
) -> Any:
    """The group whose ranks must agree, or `None` if this process judges alone."""
    if world_size() == 1:
        return None
    _refuse_unsupported(optimizer, model, parameters)
    meshes = {mesh for mesh in parameters.meshes if mesh is not None}
    sharing = {rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}
    group: Any = choice or _infer_group(optimizer, model, sharing)
    members = [dist.get_rank()] if choice == "local" else dist.get_process_group_ranks(group)
    if outside := sharing.difference(members):
        raise ValueError(
            f"the DTensor parameters also live on rank {min(outside)}, which process_group leaves "
            "out, so their norms would be wrong. Pass a group that holds their whole mesh"
        )
    return group if len(members) > 1 else None


def _infer_group(optimizer: Optimizer, model: Model | None, sharing: set[int]) -> Any:
    if len(sharing) == world_size():
        return dist.group.WORLD
    if sharing:
        raise ValueError(
            f"the DTensor parameters live on {len(sharing)} of {world_size()} ranks, and "
            "pymonitor cannot tell what the others hold. Pass process_group= the group of the "
            "ranks that hold these parameters or replicas of them"
        )
    if ddp := find_ddp(model):
        return ddp.process_group
    if _is_zero(optimizer):
        return optimizer.process_group  # type: ignore[attr-defined]
    raise ValueError(
        f"there are {world_size()} ranks, and neither a DistributedDataParallel model nor DTensor "
        f"parameters to say which of them belong together. {CHOICES}"
    )


def _is_zero(optimizer: Optimizer) -> bool:
    return any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in optimizer.__class__.__mro__)


def _refuse_unsupported(optimizer: Optimizer, model: Model | None, parameters: Parameters) -> None:
    if any(map(torch_internals.is_fsdp1_shard, parameters.tensors)):
        raise NotImplementedError(
            "pymonitor cannot guard FullyShardedDataParallel (FSDP1), whose shards look like whole "
            "tensors. Use torch.distributed.fsdp.fully_shard (FSDP2)"
        )
    if any(_is_zero(m) and torch_internals.overlaps_with_ddp(m) for m in members_of(optimizer)):
        raise NotImplementedError(
            "pymonitor cannot guard ZeroRedundancyOptimizer with overlap_with_ddp=True, which "
            "updates the weights during the backward pass"
        )
    if (ddp := find_ddp(model)) and torch_internals.is_joining(ddp):
        raise NotImplementedError(
            "pymonitor cannot guard DistributedDataParallel under Join, since a rank that has run "
            "out of data would miss its collective. Give every rank the same number of batches"
        )

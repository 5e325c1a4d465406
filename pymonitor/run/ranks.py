"""Learns whether the other ranks are watched too, and whether they train the same model.

It goes through the job's store, since a collective would hang if some rank were not watched.
"""

import enum
import time
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from torch import distributed as dist
from torch import nn
from torch.optim import Optimizer

from pymonitor.backends import devices
from pymonitor.distributed.collectives import world_size
from pymonitor.distributed.groups import GroupChoice
from pymonitor.model.naming import find_ddp
from pymonitor.model.parameters import Parameters
from pymonitor.model.rates import read_rates

_PATIENCE_SECONDS = 10.0
_uses: Counter[str] = Counter()


class RankAgreement(enum.Enum):
    ALIKE = "alike"  # every rank has the same weights and gradients
    UNLIKE = "unlike"
    STAGES = "stages"  # they are unlike, and each has passed tensors to and from another
    MISSING = "missing"  # some rank is not watched, or does not step this optimizer


def meet(key: str, describe: Callable[[], object], is_stage: bool) -> RankAgreement:
    """Every rank gets the same answer. Those that are alike describe themselves alike."""
    if world_size() == 1:
        return RankAgreement.ALIKE
    store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    key = _unused(key)
    keys = [f"{key}/{rank}" for rank in range(world_size())]
    store.set(keys[dist.get_rank()], f"{zlib.crc32(repr(describe()).encode())} {is_stage}")
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (are_all_here := store.check(keys)) and time.monotonic() < deadline:
        time.sleep(0.01)
    if not are_all_here:
        seen = RankAgreement.MISSING
    else:
        prints, stages = zip(
            *(value.decode().split() for value in store.multi_get(keys)), strict=True
        )
        unlike = RankAgreement.STAGES if set(stages) == {"True"} else RankAgreement.UNLIKE
        seen = RankAgreement.ALIKE if len(set(prints)) == 1 else unlike
    # The first to conclude decides for all, since the last may arrive as another gives up.
    return RankAgreement(store.compare_set(key, "", seen.value).decode())


def agree_on(folder: Path) -> Path:
    """Each rank has read the clock for itself. The first to ask names the folder for all."""
    if world_size() == 1:
        return folder
    store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    return folder.with_name(store.compare_set(_unused("folder"), "", folder.name).decode())


def choose_group(
    agreement: RankAgreement, model: nn.Module | None, parameters: Parameters
) -> GroupChoice:
    if agreement is RankAgreement.MISSING:
        return "local"
    if world_size() == 1 or parameters.has_dtensors or find_ddp(model):
        return None
    # Equal gradients were averaged by the program itself.
    return dist.group.WORLD if agreement is RankAgreement.ALIKE else "local"


def _unused(key: str) -> str:
    """The store outlasts a block of `pymonitor.watch`, and has that block's answers."""
    _uses[key] += 1
    return f"pymonitor/{key}-{_uses[key]}"


def sample_of(optimizer: Optimizer, parameters: Parameters) -> object:
    tensors = [] if parameters.has_dtensors else [*parameters.tensors, *parameters.gradients()]
    dense = (tensor for tensor in tensors if tensor is not None and not tensor.is_sparse)
    with devices.waits_allowed(parameters.device):
        sample = [tensor.detach().flatten()[:4].tolist() for tensor in dense]
    return sample, read_rates(optimizer.param_groups)

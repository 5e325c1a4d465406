"""Host memory for snapshots."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
import torch
from torch import Tensor

from pymonitor.backends import devices

_LARGEST_BLOCK = 2**30
_ALIGNMENT = 64
# For cgroup v2 and v1: the controller's name, its folder, the file with its limit, and the
# statistics of what cannot be reclaimed.
_CGROUPS = (
    ("", "/sys/fs/cgroup", "memory.max", ("anon", "shmem")),
    ("memory", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
)


def available_bytes() -> int:
    """What the machine has free, or less in a container or a scheduler's job."""
    return min([psutil.virtual_memory().available, *_free_in_cgroups()])


def _free_in_cgroups() -> Iterator[int]:
    """A limit can be on any group above the process's own. Slurm's is on the job's."""
    for controller, root, limit, keys in _CGROUPS:
        own = _cgroup_of(controller)
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError, KeyError):  # no such limit
                folder = Path(root, group)
                lines = (folder / "memory.stat").read_text().splitlines()
                used = dict(map(str.split, lines))
                yield int((folder / limit).read_text()) - sum(int(used[key]) for key in keys)


def _cgroup_of(controller: str) -> Path:
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controller in controllers.split(","):
                return Path(group.lstrip("/"))
    return Path()


def bytes_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def host_buffers(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """One like each tensor. Those for a GPU are pinned, so that a copy does not wait.

    torch rounds every pinned allocation up to a power of two, so they share blocks of such sizes.
    """
    sizes = [
        -(-bytes_of(t) // _ALIGNMENT) * _ALIGNMENT * devices.is_cuda(t.device) for t in tensors
    ]
    remaining, blocks = sum(sizes), list[Tensor]()  # the unused end of each
    for tensor, size in zip(tensors, sizes, strict=True):
        strides = torch.empty_like(tensor, device="meta").stride()
        if not size:
            yield torch.empty_strided(
                tensor.shape, strides, dtype=tensor.dtype, device=devices.HOST
            )
            continue
        index = next((i for i, block in enumerate(blocks) if len(block) >= size), len(blocks))
        if index == len(blocks):
            wanted = min(1 << remaining.bit_length() - 1, _LARGEST_BLOCK)
            with devices.make_current(tensor.device):
                words = devices.pinned_zeros(max(wanted, 1 << (size - 1).bit_length()) // 8)
            blocks.append(words.view(torch.uint8))
        taken, blocks[index] = blocks[index][:size], blocks[index][size:]
        remaining -= size
        yield taken.view(tensor.dtype).as_strided(tensor.shape, strides)

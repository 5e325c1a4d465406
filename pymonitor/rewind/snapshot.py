"""A copy of nested tensors and values in host memory, which is restored in place."""

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pymonitor import torch_internals
from pymonitor.backends import devices
from pymonitor.model import shards
from pymonitor.rewind import memory

Path = tuple[Hashable, ...]


@dataclass(frozen=True)
class _Stored:
    """A tensor's local part, and what it takes to make it anew if the live one has gone."""

    buffer: Tensor
    device: torch.device
    as_whole: Callable[[Tensor], Tensor]


class HostSnapshot:
    def __init__(self) -> None:
        self._buffers: dict[Path, Tensor] = {}
        self._tree: Any = None

    @property
    def buffers(self) -> list[Tensor]:
        return list(self._buffers.values())

    def buffer_at(self, *path: Hashable) -> Tensor:
        return self._buffers[path]

    def reserve(self, tree: Any) -> None:
        """Allocates what `take` will need, and keeps what is stored."""
        wanted = {path: part for path, part in local_tensors_in(tree).items() if _is_plain(part)}
        missing = [p for p, part in wanted.items() if not _fits(self._buffers.get(p), part)]
        with torch.inference_mode(False):
            buffers = memory.host_buffers([wanted[path] for path in missing])
            self._buffers.update(zip(missing, buffers, strict=True))

    def take(self, tree: Any, shared: Sequence[Tensor]) -> None:
        """Queues the copies on each device's current stream. Objects may refer to `shared`."""
        self.reserve(tree)
        memo = {id(tensor): tensor for tensor in shared}

        def store(path: Path, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return copy.deepcopy(value, memo)
            part = shards.local(value).detach()
            if _is_plain(part):
                buffer = self._buffers[path].copy_(part, non_blocking=devices.is_cuda(part.device))
            else:
                buffer = self._buffers[path] = _copy_on(devices.HOST, part)
            return _Stored(buffer, part.device, shards.joiner_for(value))

        self._tree = _map_leaves(store, tree)

    def restore(self, tree: dict[str, Any], shared: Sequence[Tensor]) -> None:
        """Into the tensors and dicts that the tree has. The devices must be idle."""
        _restored(self._tree, tree, {id(tensor): tensor for tensor in shared})


def local_tensors_in(tree: Any) -> dict[Path, Tensor]:
    found: dict[Path, Tensor] = {}

    def note(path: Path, value: Any) -> None:
        if isinstance(value, Tensor):
            found[path] = shards.local(value)

    _map_leaves(note, tree)
    return found


def _map_leaves(function: Callable[[Path, Any], Any], tree: Any, path: Path = ()) -> Any:
    """torch's pytree takes a subclass of dict for a leaf, and an optimizer's state may be one."""
    if isinstance(tree, dict):
        mapped = copy.copy(tree)  # of the same kind
        mapped.update({key: _map_leaves(function, v, (*path, key)) for key, v in tree.items()})
        return mapped
    if type(tree) in (list, tuple):
        return type(tree)(_map_leaves(function, v, (*path, i)) for i, v in enumerate(tree))
    return function(path, tree)


def _restored(stored: Any, live: Any, memo: dict[int, Any]) -> Any:
    if isinstance(stored, _Stored):
        part = shards.local(live).detach() if isinstance(live, Tensor) else None
        if part is None or not _fits(part, stored.buffer) or part.layout != torch.strided:
            return stored.as_whole(_copy_on(stored.device, stored.buffer))
        part.copy_(stored.buffer)
        return live
    if isinstance(stored, dict):
        target, known = (live, dict(live)) if isinstance(live, dict) else (copy.copy(stored), {})
        target.clear()
        target.update({key: _restored(v, known.get(key), memo) for key, v in stored.items()})
        return target
    if type(stored) in (list, tuple):
        is_alike = type(live) is type(stored) and len(live) == len(stored)
        pairs = zip(stored, live if is_alike else [None] * len(stored), strict=True)
        return type(stored)(_restored(item, own, memo) for item, own in pairs)
    return copy.deepcopy(stored, memo)


def _copy_on(device: torch.device, tensor: Any) -> Any:
    """A subclass's own `to` may share the tensors inside it, as that of torchao's state does."""
    if not hasattr(tensor, "__tensor_flatten__") or tensor.layout != torch.strided:
        return tensor.to(device, copy=True)
    names, context = tensor.__tensor_flatten__()
    inner = {name: _copy_on(device, getattr(tensor, name)) for name in names}
    return type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not torch_internals.is_wrapper_subclass(type(tensor))


def _fits(first: Tensor | None, second: Tensor) -> bool:
    return first is not None and (first.shape, first.dtype) == (second.shape, second.dtype)

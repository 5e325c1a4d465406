"""The batches behind a step, as `track` hands them to diagnosis."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pymonitor.formats.incidents import Fields

Array = Tensor | np.ndarray[Any, Any]
# Past this a batch is not worth walking on the training thread.
_MAX_ITEMS = 256
_PLAIN = (str, int, float, type(None))
_SEQUENCES = (list, tuple)
_MAPPINGS = (dict, Mapping)


class Contents:
    """A batch's arrays by reference, in containers of our own, since programs edit theirs."""

    __slots__ = ("_detaches", "arrays", "bytes", "is_on_host", "shapes", "tree")

    def __init__(self, batch: Any, detach: bool = True) -> None:
        self._detaches = detach
        self.arrays: list[Array] = []
        self.shapes: list[tuple[int, ...]] = []
        self.bytes = 0
        self.is_on_host = True
        self.tree = self._copy_container(batch, 0)

    def _copy_all(self, items: Iterable[Any], depth: int) -> list[Any]:
        copies: list[Any] = []
        for item in items:
            if isinstance(item, Tensor):
                if item.is_nested or item.layout is not torch.strided:
                    copies.append(None)
                    continue
                self.is_on_host &= item.is_cpu
                if item.requires_grad and self._detaches:
                    item = item.detach()
            elif not isinstance(item, np.ndarray):
                copies.append(self._copy_container(item, depth + 1))
                continue
            copies.append(item)
            self.arrays.append(item)
            self.shapes.append(item.shape)
            self.bytes += item.nbytes
        return copies

    def _copy_container(self, item: Any, depth: int) -> Any:
        """Objects of other kinds are left out, since their size is unknown."""
        if depth > 8 or len(self.arrays) > _MAX_ITEMS:
            return None
        if isinstance(item, _SEQUENCES):
            # Such as file names or captions.
            if len(item) > 8 and isinstance(item[0], _PLAIN) and not hasattr(item, "_fields"):
                return list(item) if len(item) <= 16 * _MAX_ITEMS else None
            values = self._copy_all(item[:_MAX_ITEMS], depth)
            if hasattr(item, "_fields"):
                return Fields(zip(item._fields, values, strict=False))
            return values if isinstance(item, list) else tuple(values)
        if isinstance(item, _MAPPINGS):
            return dict(zip(item, self._copy_all(item.values(), depth), strict=False))
        if isinstance(item, _PLAIN):
            return item
        if isinstance(item, Tensor | np.ndarray):
            return self._copy_all([item], depth)[0]
        if is_dataclass(item):
            return Fields(
                self._copy_container(
                    {f.name: getattr(item, f.name, None) for f in fields(item)}, depth
                )
            )
        return None


class Source(NamedTuple):
    """A map-style data set, whether workers read it, and what makes a batch of its samples."""

    dataset: Any
    has_workers: bool
    is_batched: bool  # by the loader
    collate: Callable[[Any], Any]


@dataclass(slots=True)
class Batch:
    contents: Contents | None  # until it is no longer needed, or there is no room
    indices: Sequence[Any] | None
    source: Source | None
    is_one_sample: bool = False  # the loader does no batching
    is_on_host: bool = True
    # Diagnosis frees nothing itself, since freeing pinned memory is a CUDA call.
    is_seen: bool = False


def named_arrays(tree: Any, path: str = "batch") -> dict[str, Array]:
    if isinstance(tree, Tensor | np.ndarray):
        return {path: tree}
    if isinstance(tree, Fields):
        parts = {f"{path}.{name}": value for name, value in tree.items()}
    elif isinstance(tree, dict | list | tuple):
        items = tree.items() if isinstance(tree, dict) else enumerate(tree)
        parts = {f"{path}[{key!r}]": value for key, value in items}
    else:
        return {}
    return {k: v for name, part in parts.items() for k, v in named_arrays(part, name).items()}


@dataclass(slots=True)
class Delivery:
    """Waits in a queue until the step's record has reached diagnosis."""

    number: int  # as in the record's facts
    batches: list[Batch]
    saves_incidents: bool


# The batches of this many steps show what ordinary inputs look like.
SAMPLED_STEPS = 8

"""The arrays in a batch, found without running any of the program's own code."""

import collections
import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pymonitor import pytree, torch_internals
from pymonitor.formats.incidents import Fields

Array = Tensor | np.ndarray[Any, Any]
# Past this a batch is not worth walking on the training thread. It also ends a walk in a cycle.
_MAX_ITEMS = 512
_MAX_DEPTH = 8
_ARRAYS, _SEQUENCES = (Tensor, np.ndarray), (list, tuple)
_PLAIN = (str, bytes, bool, int, float, type(None))


class Contents:
    """A batch's arrays by reference, in containers of our own, since programs edit theirs.

    Attributes:
        is_whole: False if some part is not an array that can be checked.
        has_lost_arrays: In a copy, whether some had been overwritten or freed.
        edited: In a copy, the names of the arrays that the loop had changed in place.
    """

    def __init__(self, batch: Any) -> None:
        self._items_left = _MAX_ITEMS
        self.arrays: list[Array] = []
        self.shapes: list[tuple[int, ...]] = []
        self.bytes = 0
        self.is_on_host = self.is_whole = True
        self.edited: set[str] = set()
        self.has_lost_arrays = False
        self.overwritten: set[int] = set()  # addresses
        self.tree = self._walk(batch, 0)
        self._note_arrays()

    def copy(self, most_bytes: float) -> "Contents":
        """A private copy, which another thread may read. Past `most_bytes`, of the first rows."""

        def rows_of(array: Array) -> Array | None:
            is_cut = self.bytes > most_bytes and array.ndim
            rows = array[: int(len(array) * most_bytes / self.bytes) + 1] if is_cut else array
            return _private_copy(rows)

        result = copy.copy(self)
        result.overwritten = set(self.overwritten)
        result._replace_arrays(rows_of)
        return result

    def give_back_borrowed(self, most_bytes: float) -> None:
        """Memory that is not the arrays' own, such as a mapped file, can go with the next batch."""

        def owned(array: Array) -> Array | None:
            if not is_borrowed(array):
                return array
            return _private_copy(array) if self.bytes <= most_bytes else None

        if any(map(is_borrowed, self.arrays)):
            self._replace_arrays(owned)

    def is_intact(self) -> bool:
        return all(map(self._is_intact, self.arrays, self.addresses))

    def _is_intact(self, array: Array, address: int) -> bool:
        # Its address changes when the program frees or resizes its storage.
        is_in_place = _address_of(array) == address and address not in self.overwritten
        return not array.nbytes or (is_in_place and bool(address))

    def _replace_arrays(self, convert: Callable[[Array], Array | None]) -> None:
        replacements, edited = {}, set()
        for array, version, address in zip(
            self.arrays, self._versions, self.addresses, strict=True
        ):
            replacements[id(array)] = convert(array) if self._is_intact(array, address) else None
            if _version_of(array) != version:
                edited.add(id(array))
        named = named_arrays(self.tree).items()
        self.edited = self.edited | {name for name, array in named if id(array) in edited}
        self.tree = pytree.map_leaves(lambda leaf: replacements.get(id(leaf), leaf), self.tree)
        self.arrays = [array for array in replacements.values() if array is not None]
        self.has_lost_arrays |= len(self.arrays) < len(replacements)
        self.bytes = sum(array.nbytes for array in self.arrays)
        self._note_arrays()

    def _note_arrays(self) -> None:
        self._versions = list(map(_version_of, self.arrays))
        self.addresses = list(map(_address_of, self.arrays))

    def _walk(self, item: Any, depth: int) -> Any:
        self._items_left -= 1
        if isinstance(item, _ARRAYS):
            return self._add(item)
        if isinstance(item, _PLAIN):
            self.is_whole &= not isinstance(item, float)
            return item
        if depth < _MAX_DEPTH and (walked := self._walk_container(item, depth)) is not None:
            return walked
        self.is_whole = False
        return None

    def _walk_container(self, item: Any, depth: int) -> Any:
        if isinstance(item, _SEQUENCES):
            items = (list if isinstance(item, list) else tuple).__iter__(item)  # type: ignore[arg-type]
            if names := getattr(type(item), "_fields", None):
                return Fields(self._walk_named(zip(names, items, strict=False), depth))
            values = list(itertools.islice(items, 8 * _MAX_ITEMS))
            if len(values) > 8 and (kinds := set(map(type, values))).issubset(_PLAIN):
                self.is_whole &= float not in kinds  # such as file names, captions or token ids
                return values
            values = [self._walk(value, depth + 1) for value in values if self._items_left > 0]
            self.is_whole &= self._items_left > 0
            return values if isinstance(item, list) else tuple(values)
        if (entries := _entries_of(item)) is not None:
            return self._walk_named(dict.items(entries), depth)
        if dataclasses.is_dataclass(item):
            named = ((f.name, getattr(item, f.name, None)) for f in dataclasses.fields(item))
            return Fields(self._walk_named(named, depth))
        return None

    def _walk_named(self, items: Iterable[tuple[Any, Any]], depth: int) -> dict[Any, Any]:
        walked = {}
        for name, item in items:
            if self._items_left <= 0:
                self.is_whole = False
                break
            walked[name] = self._walk(item, depth + 1)
        return walked

    def _add(self, array: Array) -> Array | None:
        if isinstance(array, Tensor):
            is_wrapper = type(array) is not Tensor and torch_internals.is_wrapper_subclass(
                type(array)
            )
            if is_wrapper or array.is_nested or array.layout is not torch.strided:
                self.is_whole = False
                return None
            if array.requires_grad:
                array = array.detach()
            self.is_on_host &= array.is_cpu
        self.arrays.append(array)
        self.shapes.append(array.shape)
        self.bytes += array.nbytes
        return array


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


def _entries_of(item: object) -> dict[Any, Any] | None:
    """The dict behind a mapping. Going through the mapping could load or compute each entry."""
    if isinstance(item, collections.UserDict):
        item = item.data
    elif type(item).__module__.startswith("tensordict."):
        item = getattr(item, "__dict__", {}).get("_tensordict")
    return item if isinstance(item, dict) else None


def _version_of(array: Array) -> int:
    return torch_internals.version_of(array) if isinstance(array, Tensor) else 0


def _address_of(array: Array) -> int:
    return array.data_ptr() if isinstance(array, Tensor) else array.__array_interface__["data"][0]


def is_borrowed(array: Array) -> bool:
    if isinstance(array, Tensor):
        # A worker's shared memory and pinned memory are a tensor's own, though of a fixed size.
        return not (array.untyped_storage().resizable() or array.is_shared() or array.is_pinned())
    owner = array if array.base is None else array.base
    return not (isinstance(owner, np.ndarray) and owner.flags.owndata)


def _private_copy(array: Array) -> Array:
    """Never pinned, since freeing pinned memory is a CUDA call."""
    if isinstance(array, np.ndarray):
        return np.array(array, order="C")
    return array.as_subclass(Tensor).clone(memory_format=torch.contiguous_format)

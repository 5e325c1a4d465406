"""Learns which samples a DataLoader puts in each batch, without changing what it draws."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
    default_convert,
)
from torch.utils.weak import WeakIdKeyDictionary

from pymonitor import torch_internals
from pymonitor.tracking.batches import Batch, Source
from pymonitor.tracking.contents import Contents

_numbers = WeakIdKeyDictionary()
_next_number = itertools.count()


class Pass:
    """One pass over a loader."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self._drawn: deque[Any] = deque()
        self._source: Source | None = None
        self._is_unbatched = False
        if not _draws_indices_in_order(loader):
            self.iterator = iter(loader)
            return
        assert isinstance(loader, DataLoader)
        self._is_unbatched = loader.batch_sampler is None
        self._source = Source(
            dataset=loader.dataset,
            number=_number_of(loader),
            has_workers=loader.num_workers > 0,
            is_batched=not self._is_unbatched,
            collate=loader.collate_fn,
            keeps_order=_keeps_order(loader),
        )
        with torch_internals.index_sampler_replaced(loader, lambda s: _Watched(s, self._drawn)):
            self.iterator = iter(loader)

    def describe(self, contents: Contents) -> Batch:
        """The batch that the iterator has just given."""
        indices = self._drawn.popleft() if self._drawn else None
        if not self._source:
            indices = None
        is_one_sample = self._is_unbatched and isinstance(indices, int)
        kept = contents if contents.is_on_host and contents.arrays else None
        indices = [indices] if is_one_sample else indices
        return Batch(kept, indices, self._source, is_one_sample, contents.is_on_host)

    def lose_track(self) -> None:
        """After an error, which may or may not have used up a draw."""
        self._source = None


class _Watched:
    def __init__(self, sampler: Any, drawn: deque[Any]) -> None:
        self._sampler, self._drawn = sampler, drawn

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        # Not a generator, so that a sampler draws its random numbers exactly when it would have.
        return map(self._note, iter(self._sampler))

    def _note(self, indices: Any) -> Any:
        # A sampler may refill one list, or shuffle the array that it gives views of.
        if isinstance(indices, Tensor | np.ndarray):
            self._drawn.append(indices.tolist() if getattr(indices, "is_cpu", True) else None)
        else:
            self._drawn.append(list(indices) if isinstance(indices, list) else indices)
        return indices


def _number_of(loader: DataLoader[Any]) -> int:
    # A list takes no weak reference.
    owner = loader.dataset if type(loader.dataset).__weakrefoffset__ else loader
    return _numbers.setdefault(owner, next(_next_number))  # type: ignore[no-any-return]


def _keeps_order(loader: DataLoader[Any]) -> bool:
    """Any other function may sort, drop or pack the samples."""
    if loader.batch_sampler is not None:
        return loader.collate_fn is default_collate and _fetches_in_order(loader.dataset)
    is_indexed_plainly = type(loader.dataset) in (Tensor, TensorDataset)
    return loader.collate_fn is default_convert and is_indexed_plainly


def _fetches_in_order(dataset: Any) -> bool:
    """A data set that fetches many samples at once may sort them, as for HDF5."""
    fetch_many = getattr(type(dataset), "__getitems__", None)
    if fetch_many is Subset.__getitems__:
        return _fetches_in_order(dataset.dataset)
    return fetch_many is None or fetch_many.__module__.startswith("datasets.")  # Hugging Face's


def _draws_indices_in_order(loader: object) -> bool:
    """A subclass with an iterator of its own may skip, split or reorder batches."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
        and loader.in_order
    )

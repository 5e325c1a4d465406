"""Learns which samples a DataLoader puts in each batch, without changing what it draws."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.weak import WeakIdKeyDictionary

from pymonitor import torch_internals
from pymonitor.capture.batches import ORDINARY_BYTES, Batch, Source, indices_of
from pymonitor.capture.contents import Contents
from pymonitor.capture.order import Order
from pymonitor.capture.rows import fetches_in_order, keeps_order
from pymonitor.capture.tokens import holds_tokens

_numbers = WeakIdKeyDictionary()
_next_number = itertools.count()


class Pass(Iterator[Any]):
    """One pass over a loader."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self._drawn: deque[Any] = deque()
        self._collated: list[Any] = []  # the samples of the batch that is being fetched
        self._source: Source | None = None
        self._order: Order | None = None
        self._is_unbatched = False
        if not is_plain_loader(loader):
            self.iterator = iter(loader)
            return
        assert isinstance(loader, DataLoader)
        self._order = Order(loader, number := number_dataset(loader))
        if isinstance(loader.dataset, IterableDataset):
            self.iterator = iter(loader)
            return
        self._is_unbatched = loader.batch_sampler is None
        self._source = Source(
            dataset=loader.dataset,
            number=number,
            has_workers=loader.num_workers > 0,
            is_batched=not self._is_unbatched,
            collate=loader.collate_fn,
            keeps_order=keeps_order(loader),
        )
        collate = loader.collate_fn
        is_doubtful = not (self._source.keeps_order or self._is_unbatched)
        if is_doubtful and not loader.num_workers and fetches_in_order(loader.dataset):
            loader.collate_fn = functools.partial(_note_and_collate, self._collated, collate)
        try:
            with torch_internals.index_sampler_replaced(loader, lambda s: _Watched(s, self._drawn)):
                self.iterator = iter(loader)
        finally:
            loader.collate_fn = collate

    def __next__(self) -> Any:
        try:
            return next(self.iterator)
        except StopIteration:
            if self._order:
                self._order.is_complete = True
            raise
        except BaseException:
            self.lose_track()
            raise

    def describe(self, given: object) -> tuple[Batch, Contents]:
        """The batch that has just been given."""
        contents = read_contents(given)
        indices = self._drawn.popleft() if self._drawn else None
        batch = describe_unknown(contents)
        if self._source:
            batch.is_one_sample = self._is_unbatched and isinstance(indices, int)
            batch.indices = [indices] if batch.is_one_sample else indices
            batch.source = self._source
            if self._collated and contents.bytes <= ORDINARY_BYTES and holds_tokens(contents):
                batch.samples = self._collated[:]
        self._collated.clear()
        if order := self._order:
            order.add(contents, indices_of(batch) if order.wants_draws() else [])
            batch.order = order
        return batch, contents

    def lose_track(self) -> None:
        """After an error, which may or may not have used up a draw."""
        self._source = self._order = None


def read_contents(given: object) -> Contents:
    try:
        return Contents(given)
    except Exception:  # its step is still timed and counted
        return Contents(object())


def describe_unknown(contents: Contents) -> Batch:
    kept = contents if contents.is_on_host and contents.arrays else None
    return Batch(kept, is_on_host=contents.is_on_host)


def is_plain_loader(loader: object) -> bool:
    """A subclass with an iterator of its own may skip, split or reorder batches."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and loader.in_order
    )


def number_dataset(loader: DataLoader[Any]) -> int:
    """A list takes no weak reference, so it keeps its number while some loader of it lives."""
    if type(dataset := loader.dataset).__weakrefoffset__:
        return _numbers.setdefault(dataset, next(_next_number))  # type: ignore[no-any-return]
    loaders = (owner for owner in list(_numbers) if isinstance(owner, DataLoader))
    earlier = next((owner for owner in loaders if owner.dataset is dataset), None)
    _numbers[loader] = number = next(_next_number) if earlier is None else _numbers[earlier]
    return number


def _note_and_collate(noted: list[Any], collate: Callable[[Any], Any], samples: Any) -> Any:
    noted[:] = samples if type(samples) is list else ()
    return collate(samples)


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

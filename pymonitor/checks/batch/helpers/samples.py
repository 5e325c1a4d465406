"""Which sample of which data set a row of a batch is."""

from collections.abc import Hashable
from dataclasses import dataclass

from pymonitor.capture.batches import Batch, indices_of

# The number of a loader's data set, and an index into it.
SampleKey = tuple[int, Hashable]


@dataclass(frozen=True)
class Sample:
    dataset_number: int
    index: Hashable
    dataset: str  # the name of its class
    underlying: str | None  # an expression for it, under subsets and concatenations

    @classmethod
    def drawn_for(cls, batch: Batch, index: Hashable) -> "Sample":
        assert batch.source is not None
        dataset = type(batch.source.dataset).__name__
        return cls(batch.source.number, index, dataset, batch.underlying.get(index))

    @property
    def key(self) -> SampleKey:
        return self.dataset_number, self.index


def samples_of(batch: Batch) -> list[Sample]:
    """In the order in which they were drawn. A stream's samples have no names."""
    return [Sample.drawn_for(batch, index) for _, index in keys_of(batch)]


def keys_of(batch: Batch) -> list[SampleKey]:
    return [(batch.source.number, index) for index in indices_of(batch)] if batch.source else []


def sample_in_row(batch: Batch, row: int, rows: int, place: int | None = None) -> Sample | None:
    """`None` unless it is certain.

    Args:
        batch: With the indices that were drawn for it.
        row: Of one of its arrays.
        rows: How many that array has.
        place: Among the drawn indices, if the row's contents have shown that.
    """
    if not batch.source:
        return None
    indices = indices_of(batch)
    if len(indices) == 1:
        place = 0
    elif len(indices) != rows:
        return None
    elif place is None and batch.source.keeps_order:
        place = row
    return None if place is None else Sample.drawn_for(batch, indices[place])

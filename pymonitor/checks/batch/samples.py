"""Which sample of which data set a row of a batch is."""

from collections.abc import Hashable
from typing import NamedTuple

from pymonitor.capture.batches import Batch, indices_of

# The number of a loader's data set, and an index into it.
SampleKey = tuple[int, Hashable]


class Sample(NamedTuple):
    key: SampleKey
    dataset: str  # the name of its class
    underlying: str | None  # an expression for it, under subsets and concatenations

    @classmethod
    def at(cls, batch: Batch, index: Hashable) -> "Sample":
        assert batch.source is not None
        dataset = batch.source.dataset
        return cls(
            (batch.source.number, index), type(dataset).__name__, batch.underlying.get(index)
        )


def keys_of(batch: Batch) -> list[SampleKey]:
    return [(batch.source.number, index) for index in indices_of(batch)] if batch.source else []


def sample_in_row(batch: Batch, row: int, rows: int) -> Sample | None:
    """`None` unless it is certain."""
    indices = indices_of(batch)
    if batch.source and len(indices) == 1:
        return Sample.at(batch, indices[0])
    if batch.source and batch.source.keeps_order and len(indices) == rows:
        return Sample.at(batch, indices[row])
    return None

"""Which sample of which data set a row of a batch is."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from pymonitor.tracking.batches import Batch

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
            (batch.source.number, index), type(dataset).__name__, _underlying(dataset, index)
        )


def indices_of(batch: Batch) -> list[Hashable]:
    indices = batch.indices
    if isinstance(indices, torch.Tensor | np.ndarray):
        indices = indices.tolist()
    if not isinstance(indices, list | tuple | range) or not indices:
        return []
    if isinstance(indices[0], int | str):
        return list(indices)
    return [int(i) for i in indices] if hasattr(indices[0], "__index__") else []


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


def _underlying(dataset: Any, index: Any) -> str | None:
    path = ""
    # By the method, since a subclass with its own may index in another way.
    while isinstance(index, int) and index >= 0:
        look_up = getattr(type(dataset), "__getitem__", None)
        if look_up is Subset.__getitem__:
            dataset, index, path = dataset.dataset, dataset.indices[index], f"{path}.dataset"
            index = int(index) if hasattr(index, "__index__") else index
        elif look_up is ConcatDataset.__getitem__:
            part = sum(size <= index for size in dataset.cumulative_sizes)
            index -= dataset.cumulative_sizes[part - 1] if part else 0
            dataset, path = dataset.datasets[part], f"{path}.datasets[{part}]"
        else:
            break
    return f"loader.dataset{path}[{index!r}]" if path else None

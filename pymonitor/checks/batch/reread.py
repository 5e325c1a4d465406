"""Fetches samples again, in this process. It runs the program's data set and collate function."""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from pymonitor.capture.batches import Batch, indices_of
from pymonitor.capture.contents import Contents
from pymonitor.capture.tokens import find_empty_rows
from pymonitor.checks.batch.empty_sequences import Emptiness
from pymonitor.checks.batch.inspector import Suspect
from pymonitor.diagnosis.random_state import random_state_restored


def refetch(batch: Batch) -> Batch:
    assert batch.source is not None
    dataset, indices = batch.source.dataset, indices_of(batch)
    with random_state_restored():
        if not batch.source.is_batched:
            samples = dataset[indices[0] if batch.is_one_sample else batch.indices]
        elif fetch_many := getattr(dataset, "__getitems__", None):
            samples = fetch_many(indices)
        else:
            samples = [dataset[index] for index in indices]
        copy = Contents(batch.source.collate(samples)).copy(math.inf)
    return replace(
        batch,
        copy=copy,
        source=batch.source._replace(has_workers=False),
        empty_rows=find_empty_rows(copy, batch.is_one_sample),
    )


def find_culprits(suspect: Suspect) -> tuple[list[Hashable], bool]:
    """The indices whose samples have the fault. If there is none, whether their batch is sound."""
    batch, indices = suspect.batch, suspect.indices
    assert batch.source is not None
    if emptiness := suspect.fault.emptiness:
        return [index for index in indices if _is_empty(batch, index, emptiness)], False
    with random_state_restored():
        nonfinite = [index for index in indices if not _is_finite(batch.source.dataset[index])]
    if nonfinite or batch.source.keeps_order:
        return nonfinite, not nonfinite
    copy = refetch(batch).copy
    return [], _is_finite(copy and copy.tree)


def _is_empty(batch: Batch, index: Hashable, emptiness: Emptiness) -> bool:
    """Collated alone, since that is what pads and masks it."""
    alone = refetch(replace(batch, indices=[index])).empty_rows
    return any(e.input == emptiness.input and e.kind in (emptiness.kind, "empty") for e in alone)


def _is_finite(sample: Any) -> bool:
    if isinstance(sample, dict | list | tuple):
        return all(map(_is_finite, sample.values() if isinstance(sample, dict) else sample))
    if isinstance(sample, float | np.floating):
        return math.isfinite(sample)
    return all(
        bool(array.isfinite().all())
        if isinstance(array, Tensor)
        else array.dtype.kind != "f" or bool(np.isfinite(array).all())
        for array in Contents(sample).arrays
    )

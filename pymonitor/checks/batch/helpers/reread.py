"""Fetches samples again, in this process. It runs the program's data set and collate function."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from pymonitor import pytree
from pymonitor.capture.batches import Batch, indices_of
from pymonitor.capture.contents import Contents
from pymonitor.capture.tokens import find_empty_rows
from pymonitor.checks.batch.helpers.empty_sequences import Emptiness
from pymonitor.checks.batch.helpers.faults import Candidate
from pymonitor.checks.batch.helpers.samples import Sample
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


def find_culprits(candidate: Candidate) -> tuple[list[Sample], bool]:
    """The samples that have the fault. If there is none, whether their batch is sound."""
    batch, samples = candidate.batch, candidate.samples
    assert batch.source is not None
    if emptiness := candidate.fault.emptiness:
        return [sample for sample in samples if _is_empty(batch, sample, emptiness)], False
    with random_state_restored():
        nonfinite = [s for s in samples if not _is_finite(batch.source.dataset[s.index])]
    if nonfinite or batch.source.keeps_order:
        return nonfinite, not nonfinite
    copy = refetch(batch).copy
    return [], _is_finite(copy and copy.tree)


def _is_empty(batch: Batch, sample: Sample, emptiness: Emptiness) -> bool:
    """Collated alone, since that is what pads and masks it."""
    alone = refetch(replace(batch, indices=[sample.index])).empty_rows
    return any(e.input == emptiness.input and e.kind in (emptiness.kind, "empty") for e in alone)


def _is_finite(sample: Any) -> bool:
    return all(map(_is_finite_part, pytree.leaves(sample)))


def _is_finite_part(part: Any) -> bool:
    """It may be a container that the walker does not know, such as a dataclass."""
    values = [part] if isinstance(part, np.floating) else pytree.leaves(Contents(part).tree)
    return all(map(_is_finite_value, values))


def _is_finite_value(value: Any) -> bool:
    if isinstance(value, Tensor):
        return bool(value.isfinite().all())
    if isinstance(value, np.ndarray):
        return value.dtype.kind != "f" or bool(np.isfinite(value).all())
    return not isinstance(value, float | np.floating) or math.isfinite(value)

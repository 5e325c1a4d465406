"""A sample came non-finite from a worker, but is fine when it is read again."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pymonitor.diagnosis.batches.arrays import as_floats
from pymonitor.diagnosis.finding import counted, found
from pymonitor.diagnosis.random_state import random_state_restored
from pymonitor.records import Finding
from pymonitor.tracking.batches import Contents


@dataclass(frozen=True)
class Suspect:
    step: int
    dataset: Any
    index: Hashable


def reread(suspects: Iterable[Suspect]) -> list[Suspect]:
    """Those that are finite now."""
    with random_state_restored():
        return [suspect for suspect in suspects if _is_finite(suspect.dataset[suspect.index])]


def describe(flaky: list[Suspect]) -> Finding:
    indices = [suspect.index for suspect in flaky]
    return found(
        "flaky_loader",
        "warning",
        min(suspect.step for suspect in flaky),
        f"{counted(len(flaky), 'sample')} came non-finite from a worker but read back fine here, "
        f"such as dataset index {indices[0]}. Suspect a file handle (HDF5, LMDB) that was opened "
        "before the workers were forked: open it in each worker. A random augmentation can do the "
        "same. Other reads may be wrong without being NaN.",
        indices=indices,
    )


def _is_finite(sample: Any) -> bool:
    if isinstance(sample, float | np.floating):
        return bool(np.isfinite(sample))
    if isinstance(sample, dict | list | tuple):
        return all(map(_is_finite, sample.values() if isinstance(sample, dict) else sample))
    arrays = map(as_floats, Contents(sample).arrays)
    return all(values is None or np.isfinite(values).all() for values in arrays)

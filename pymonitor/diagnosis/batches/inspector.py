"""Looks at the batches that `track` kept, once their step's verdict is known."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pymonitor.diagnosis.batches import flaky_loader, unnormalized_input
from pymonitor.diagnosis.batches.arrays import as_floats
from pymonitor.diagnosis.batches.bad_samples import BadSamples
from pymonitor.diagnosis.batches.flaky_loader import Suspect
from pymonitor.diagnosis.random_state import random_state_restored
from pymonitor.formats.curve import Floats
from pymonitor.records import Finding, StepRecord, is_notable
from pymonitor.tracking.batches import SAMPLED_STEPS, Batch, Contents, named_arrays

_MAX_SUSPECTS = 100


class Inspector:
    def __init__(self) -> None:
        self._steps = 0
        self._unnormalized: Finding | None = None
        self._bad_samples = BadSamples()
        self._flaky: list[Suspect] = []
        self.to_reread: dict[Hashable, Suspect] = {}
        self.to_refetch: dict[int, list[Batch]] = {}

    @property
    def is_sampling(self) -> bool:
        return self._steps < SAMPLED_STEPS

    def pass_over(self, batches: list[Batch]) -> None:
        """An ordinary step, whose samples need listing only if some are under suspicion."""
        indices: list[Hashable] = []
        for batch in batches:
            batch.is_seen = True
            if self._bad_samples.has_suspects:
                indices += _indices_of(batch)
        self._bad_samples.count_good_step(indices)

    def look(self, step: int, is_bad: bool, batches: list[Batch]) -> dict[str, Any]:
        """Returns what the batches add to the step's details."""
        self._steps += 1
        details: dict[str, Any] = {}
        indices = [index for batch in batches for index in _indices_of(batch)]
        is_explained = False
        for batch in batches if is_bad or self._steps <= SAMPLED_STEPS else ():
            if (contents := batch.contents) is None:
                details["batch_is_gone"] = True
                continue
            for name, values, dtype in _arrays_of(batch, contents.tree):
                if is_bad:
                    is_explained |= self._convict(step, batch, name, values, details)
                if self._steps <= SAMPLED_STEPS:
                    self._bad_samples.learn(name, values)
                    self._unnormalized = self._unnormalized or unnormalized_input.detect(
                        step, name, values, dtype
                    )
        if not is_bad:
            self._bad_samples.count_good_step(indices)
            return {}
        if "batch_is_gone" in details and len(self._bad_samples.steps_unseen) < 100:
            self._bad_samples.steps_unseen.append(step)
            if all(batch.source and batch.is_on_host and _indices_of(batch) for batch in batches):
                self.to_refetch[step] = [replace(batch, contents=None) for batch in batches]
                details["can_refetch"] = True
        if not (is_explained or self._bad_samples.is_known(indices)):
            self._bad_samples.count_unexplained_step(step, indices)
        return details

    def look_again(self, step: int, batches: list[Batch]) -> dict[str, Any] | None:
        """Like `look`, at batches that were fetched anew. `None` if they show nothing."""
        self.to_refetch.pop(step, None)
        details: dict[str, Any] = {}
        is_explained = False
        for batch in batches:
            for name, values, _ in _arrays_of(batch, batch.contents and batch.contents.tree):
                is_explained |= self._convict(step, batch, name, values, details)
        if is_explained and step in self._bad_samples.steps_unseen:
            self._bad_samples.steps_unseen.remove(step)
        return details if is_explained else None

    def conclude_rereading(self, suspects: list[Suspect], flaky: list[Suspect]) -> None:
        for suspect in suspects:
            self.to_reread.pop(suspect.index, None)
        self._flaky += flaky
        for suspect in flaky:
            self._bad_samples.acquit(suspect.index)

    def findings(self) -> list[Finding]:
        flaky = flaky_loader.describe(self._flaky) if self._flaky else None
        bad_samples = self._bad_samples.finding(may_be_flaky=bool(self.to_reread))
        return [finding for finding in (self._unnormalized, bad_samples, flaky) if finding]

    def _convict(
        self, step: int, batch: Batch, name: str, values: Floats, details: dict[str, Any]
    ) -> bool:
        corrupt = self._bad_samples.inspect(name, values)
        indices = _indices_of(batch)
        for position, value in corrupt.items():
            # Rows are samples only if there are as many of each.
            index = indices[position] if len(indices) == len(values) else None
            if len(indices) == 1:
                index = indices[0]
            self._bad_samples.convict(step, index, position, name, value)
            if math.isfinite(value):
                continue
            details.setdefault("input", name)
            has_room = len(self.to_reread) < _MAX_SUSPECTS
            if index is not None and batch.source and batch.source.has_workers and has_room:
                self.to_reread.setdefault(index, Suspect(step, batch.source.dataset, index))
        return bool(corrupt)


def refetch(batch: Batch) -> Batch:
    """Runs the user's data set and collate function, in this process."""
    assert batch.source is not None
    dataset, indices = batch.source.dataset, _indices_of(batch)
    with random_state_restored():
        if not batch.source.is_batched:
            samples = dataset[indices[0] if batch.is_one_sample else batch.indices]
        elif fetch_many := getattr(dataset, "__getitems__", None):
            samples = fetch_many(indices)
        else:
            samples = [dataset[index] for index in indices]
        contents = Contents(batch.source.collate(samples))
    return replace(batch, contents=contents, source=batch.source._replace(has_workers=False))


def blames_batch(record: StepRecord) -> bool:
    return is_notable(record) and record.reason not in ("overflow", "halted")


def _indices_of(batch: Batch) -> list[Hashable]:
    indices = batch.indices
    if isinstance(indices, torch.Tensor | np.ndarray):
        indices = indices.tolist()
    if not isinstance(indices, list | tuple | range) or not indices:
        return []
    if isinstance(indices[0], int | str):
        return list(indices)
    return [int(i) for i in indices] if hasattr(indices[0], "__index__") else []


def _arrays_of(batch: Batch, tree: Any) -> Iterator[tuple[str, Floats, str]]:
    """Each with one sample in a row."""
    for name, array in named_arrays(tree).items():
        if (values := as_floats(array)) is not None and values.size:
            dtype = str(array.dtype).removeprefix("torch.")
            yield name, values[None] if batch.is_one_sample or not values.ndim else values, dtype

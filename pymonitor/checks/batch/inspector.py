"""Runs the checks on the copies that `track` made of batches, once a step's verdict is known."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from pymonitor.capture.batches import Batch, indices_of
from pymonitor.capture.tokens import IGNORE_INDEX
from pymonitor.checks.batch.helpers.arrays import arrays_of
from pymonitor.checks.batch.helpers.base import BatchChecker
from pymonitor.checks.batch.helpers.empty_sequences import lack_of_labels
from pymonitor.checks.batch.helpers.faults import (
    MAX_REMEMBERED,
    Candidate,
    FaultFinder,
    had_nonfinite_weights,
)
from pymonitor.checks.batch.helpers.samples import Sample
from pymonitor.diagnosis import registry
from pymonitor.records import Finding, StepRecord, is_notable


class Inspector:
    def __init__(self, muted: Collection[str] = ()) -> None:
        modules = registry.load("batch", muted).values()
        self._checkers: list[BatchChecker] = [c for module in modules for c in module.checkers()]
        # It serves the checks of the curve too, so it works whatever is muted.
        self._finder = FaultFinder()
        self.can_reread = True
        self.to_refetch: dict[int, tuple[StepRecord, list[Batch]]] = {}

    def look(
        self, record: StepRecord, is_bad: bool, is_early: bool, batches: list[Batch]
    ) -> dict[str, Any]:
        """Returns what the batches add to the step's details."""
        if record._facts and record._facts.tracked:
            for checker in self._checkers:
                checker.on_step(record.step, record._facts.tracked.epoch, batches)
        for batch in batches if is_early else ():
            arrays = arrays_of(batch)
            for checker in self._checkers:
                checker.on_early_batch(record.step, arrays)
            if not is_notable(record):
                self._finder.learn_usual(batch, arrays)
        if is_bad and had_nonfinite_weights(record):
            more = self._finder.search_for_more(record, batches)
            for checker in self._checkers if more.faults else ():
                checker.on_bad_step(more)
            return {}
        if is_bad:
            return self._look_at_bad_step(record, batches)
        if not is_notable(record):
            harmless = self._finder.learn_from_good_step(batches)
            for checker in self._checkers:
                checker.on_good_step(batches, harmless)
        # A loss that keeps clear of 0/0, as TRL's does, is 0 for such a step.
        if record.grad_norm == 0 and (emptiness := lack_of_labels(batches)):
            return {"empty_input": emptiness.describe(IGNORE_INDEX)}
        return {}

    def look_again(self, record: StepRecord, batches: list[Batch]) -> dict[str, Any] | None:
        """Like `look`, at batches that were fetched anew. `None` if they show nothing."""
        self.to_refetch.pop(record.step, None)
        bad = self._finder.search(record, batches)
        for checker in self._checkers:
            checker.on_refetch(bad)
        return bad.details if bad.faults else None

    def take_candidates(self) -> list[Candidate]:
        """The faults whose samples are worth reading again. Each is given out once."""
        candidates, self._finder.candidates = self._finder.candidates, {}
        return list(candidates.values())

    def conclude(self, candidate: Candidate, culprits: list[Sample], is_batch_finite: bool) -> None:
        """Takes the outcome of `reread.find_culprits`."""
        if rereading := self._finder.interpret(candidate, culprits, is_batch_finite):
            for checker in self._checkers:
                checker.on_reread(rereading)

    def findings(self) -> list[Finding]:
        can_reread = self.can_reread and bool(self._finder.candidates)
        return [finding for checker in self._checkers for finding in checker.findings(can_reread)]

    def _look_at_bad_step(self, record: StepRecord, batches: list[Batch]) -> dict[str, Any]:
        bad = self._finder.search_latest(record, batches)
        for checker in self._checkers:
            checker.on_bad_step(bad)
        has_room = len(self.to_refetch) < MAX_REMEMBERED
        if bad.has_lost_batch and has_room and all(map(_can_refetch, batches)):
            self.to_refetch[record.step] = record, [replace(b, copy=None) for b in batches]
            return {**bad.details, "can_refetch": self.can_reread}
        return bad.details


def _can_refetch(batch: Batch) -> bool:
    return bool(batch.source and batch.is_on_host and indices_of(batch))

"""Looks at the copies that `track` made of batches, once their step's verdict is known."""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

from pymonitor.capture.batches import Batch, indices_of
from pymonitor.checks.batch import flaky_loader, unnormalized_input
from pymonitor.checks.batch.arrays import are_all_checked, rows_of
from pymonitor.checks.batch.bad_samples import BadSamples, Fault
from pymonitor.checks.batch.empty_sequences import EmptySequences
from pymonitor.checks.batch.repeated_data import RepeatedData
from pymonitor.checks.batch.samples import Sample, sample_in_row
from pymonitor.checks.batch.usual import UsualValues
from pymonitor.records import Finding, StepRecord, is_notable

_MAX_REMEMBERED = 100


class Suspect(NamedTuple):
    """A fault that a second reading could trace to a sample, a worker or collating."""

    fault: Fault
    batch: Batch
    indices: list[Hashable]
    was_edited: bool


class Inspector:
    def __init__(self) -> None:
        self._unnormalized: Finding | None = None
        self._usual = UsualValues()
        self._bad_samples = BadSamples()
        self._empty = EmptySequences()
        self._repeated = RepeatedData()
        self._is_failing_anyway = False  # the last step was non-finite, and not by its batch
        self._flaky: dict[Sample, int] = {}
        self.can_reread = True
        self.suspects: dict[Hashable, Suspect] = {}
        self.to_refetch: dict[int, tuple[StepRecord, list[Batch]]] = {}

    def look(
        self, record: StepRecord, is_bad: bool, is_early: bool, batches: list[Batch]
    ) -> dict[str, Any]:
        """Returns what the batches add to the step's details."""
        if record._facts and record._facts.tracked:
            self._repeated.look(record.step, record._facts.tracked.epoch, batches)
        for batch in batches if is_early else ():
            arrays = list(rows_of(batch.copy, batch.is_one_sample)) if batch.copy else []
            self._unnormalized = self._unnormalized or unnormalized_input.detect(
                record.step, arrays
            )
            for rows in () if is_notable(record) else arrays:
                self._usual.learn(rows)
        if not is_bad:
            if not is_notable(record):
                self._count_good_step(batches)
            return {}
        is_explained, details = self._convict(record, batches)
        self._is_failing_anyway = _made_nonfinite(record) and not is_explained
        if "batch_is_gone" in details and len(self._bad_samples.steps_unseen) < _MAX_REMEMBERED:
            self._bad_samples.steps_unseen.append(record.step)
            if all(batch.source and batch.is_on_host and indices_of(batch) for batch in batches):
                self.to_refetch[record.step] = record, [replace(b, copy=None) for b in batches]
                details["can_refetch"] = self.can_reread
        if not is_explained:
            self._bad_samples.count_unexplained_step(record.step, batches, _did_harm(record))
        return details

    def look_again(self, record: StepRecord, batches: list[Batch]) -> dict[str, Any] | None:
        """Like `look`, at batches that were fetched anew. `None` if they show nothing."""
        self.to_refetch.pop(record.step, None)
        is_explained, details = self._convict(record, batches)
        if is_explained and record.step in self._bad_samples.steps_unseen:
            self._bad_samples.steps_unseen.remove(record.step)
        return details if is_explained else None

    def conclude(self, suspect: Suspect, culprits: list[Hashable], is_batch_finite: bool) -> None:
        fault, batch, indices, was_edited = suspect
        if fault.emptiness:
            if culprits:
                self._bad_samples.identify(fault, [Sample.at(batch, i) for i in culprits])
        elif culprits and not self._usual.may_be_nonfinite:
            self._bad_samples.identify(fault, [Sample.at(batch, i) for i in culprits])
        elif was_edited:
            return
        elif not culprits and not is_batch_finite:
            self._bad_samples.steps_spoiled_by_collating.add(fault.step)
        elif not culprits and len(indices) == 1 and batch.source and batch.source.has_workers:
            self._flaky[sample := Sample.at(batch, indices[0])] = fault.step
            self._bad_samples.acquit(sample)

    def findings(self) -> list[Finding]:
        flaky = flaky_loader.describe(self._flaky) if self._flaky else None
        bad_samples = self._bad_samples.finding(can_reread=self.can_reread and bool(self.suspects))
        findings = (self._unnormalized, bad_samples, flaky, *self._repeated.findings())
        return [finding for finding in findings if finding]

    def _count_good_step(self, batches: list[Batch]) -> None:
        self._is_failing_anyway = False
        self._bad_samples.count_good_step(batches)
        if harmless := self._empty.learn(batches):
            self._bad_samples.acquit_empty(harmless)
            kept = (
                item for item in self.suspects.items() if item[1].fault.emptiness not in harmless
            )
            self.suspects = dict(kept)

    def _convict(self, record: StepRecord, batches: list[Batch]) -> tuple[bool, dict[str, Any]]:
        """Whether some values explain the step, and the details."""
        details: dict[str, Any] = {}
        is_explained, is_whole, made_nonfinite = False, True, _made_nonfinite(record)
        for batch in batches:
            if not batch.copy or batch.copy.has_lost_arrays:
                details["batch_is_gone"] = True
            arrays = list(rows_of(batch.copy, batch.is_one_sample)) if batch.copy else []
            is_whole &= batch.copy is not None and are_all_checked(batch.copy, arrays)
            for rows in arrays:
                was_edited = batch.copy is not None and rows.name in batch.copy.edited
                for row, value in self._usual.find_corrupt(rows, made_nonfinite).items():
                    fault = Fault(record.step, rows.name, row, value, _did_harm(record))
                    sample = sample_in_row(batch, row, rows.shape[0])
                    self._suspect(fault, batch, sample, was_edited)
                    if was_edited:
                        details.setdefault("edited_input", rows.name)
                        continue
                    is_explained = True
                    self._bad_samples.convict(fault, batch, sample)
                    if not math.isfinite(value):
                        details.setdefault("input", rows.name)
        has_other_cause = is_explained or "edited_input" in details or self._is_failing_anyway
        if made_nonfinite and not has_other_cause:
            is_explained = self._convict_empty(record, batches, details)
        if batches and is_whole and not (is_explained or details):
            details["inputs_are_clean"] = True
        return is_explained, details

    def _convict_empty(
        self, record: StepRecord, batches: list[Batch], details: dict[str, Any]
    ) -> bool:
        is_loss_finite = record.loss is not None and math.isfinite(record.loss)
        for emptiness, batch, empty in (blamed := self._empty.blame(batches, is_loss_finite)):
            details["empty_input"] = emptiness.describe(empty.value)
            indices = indices_of(batch) if batch.source else []
            for count, row in enumerate(empty.rows):
                fault = Fault(record.step, empty.input, row, empty.value, True, emptiness)
                sample = sample_in_row(batch, row, empty.of)
                if len(empty.rows) == empty.of == len(indices):  # so their order does not matter
                    sample = Sample.at(batch, indices[row])
                elif empty.samples and empty.of == len(indices):
                    sample = Sample.at(batch, indices[empty.samples[count]])
                self._bad_samples.convict(fault, batch, sample)
                if indices and not sample and len(self.suspects) < _MAX_REMEMBERED:
                    suspect = Suspect(fault, replace(batch, copy=None), indices, False)
                    self.suspects.setdefault((fault.step, tuple(indices)), suspect)
        return bool(blamed)

    def _suspect(self, fault: Fault, batch: Batch, sample: Sample | None, was_edited: bool) -> None:
        if math.isfinite(fault.value) or not batch.source or len(self.suspects) >= _MAX_REMEMBERED:
            return
        # Otherwise a second reading has nothing to add.
        is_doubtful = was_edited or batch.source.has_workers or not batch.source.keeps_order
        if is_doubtful and (indices := [sample.key[1]] if sample else indices_of(batch)):
            suspect = Suspect(fault, replace(batch, copy=None), indices, was_edited)
            self.suspects.setdefault(sample.key if sample else fault.step, suspect)


def blames_batch(record: StepRecord) -> bool:
    return is_notable(record) and record.reason not in ("overflow", "halted")


def _did_harm(record: StepRecord) -> bool:
    is_unguarded = record._facts is not None and record._facts.unguarded
    return record.action != "apply" or record.reason == "running_stats" or is_unguarded


def _made_nonfinite(record: StepRecord) -> bool:
    is_finite = math.isfinite(record.grad_norm) and math.isfinite(record.loss or 0)
    return not is_finite or (record.reason == "running_stats" and record.action == "skip")

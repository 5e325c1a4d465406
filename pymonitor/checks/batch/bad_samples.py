"""Samples are corrupt or empty, as their values show, or their turning up only in bad batches."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pymonitor.capture.batches import Batch
from pymonitor.checks.batch.helpers.base import BatchChecker
from pymonitor.checks.batch.helpers.empty_sequences import Emptiness
from pymonitor.checks.batch.helpers.faults import MAX_REMEMBERED, BadStep, Fault, Rereading
from pymonitor.checks.batch.helpers.samples import Sample, SampleKey, keys_of
from pymonitor.diagnosis.finding import counted, found, joined
from pymonitor.diagnosis.registry import Check
from pymonitor.records import Finding

CHECK = Check(
    code="bad_samples",
    reads=("batch",),
    headline="some samples look corrupt",
    advice="Fix or drop the samples that are wrong",
    role="cause",
    precedence=130,
    adds_after_resume=True,
)

# These two keep memory flat when every step is bad.
_MAX_FAULTS, _MAX_COUNTED_SAMPLES = 1000, 20_000
# Two bad batches share some sample by chance too easily.
_MIN_BAD_BATCHES = 3
# How many sound samples may be expected to have been in that many bad batches by chance.
_MAX_EXPECTED_BY_CHANCE = 0.2
# With no shuffling, whole batches recur, and their samples cannot be told apart. So the samples
# that are named may fill only this share of the bad batches.
_MAX_SHARE_OF_A_BATCH = 1 / 4
_NAMED_ITEMS, _NAMED_DATASETS = 10, 5  # in the message. The evidence has them all.


def checkers() -> list[BatchChecker]:
    return [BadSamples()]


class BadSamples(BatchChecker):
    def __init__(self) -> None:
        self._by_sample: dict[SampleKey, Fault] = {}
        self._by_row: dict[tuple[int, int], Fault] = {}  # and step, where the sample is uncertain
        self._underlying: set[tuple[int, str | None]] = set()
        self._recurrence = _Recurrence()
        self._steps_with_lost_batch: list[int] = []
        self._steps_spoiled_by_collating: set[int] = set()

    def on_good_step(self, batches: list[Batch], harmless: set[Emptiness]) -> None:
        self._recurrence.count_good_step(batches)
        if harmless:
            self._clear_empty(harmless)

    def on_bad_step(self, bad: BadStep) -> None:
        for fault in bad.faults:
            self._mark_bad(fault)
        if bad.has_lost_batch and len(self._steps_with_lost_batch) < MAX_REMEMBERED:
            self._steps_with_lost_batch.append(bad.step)
        drawn = (key for batch in bad.batches for key in keys_of(batch))
        if not bad.faults and self._by_sample.keys().isdisjoint(drawn):
            self._recurrence.count_unexplained_step(bad)

    def on_refetch(self, bad: BadStep) -> None:
        for fault in bad.faults:
            self._mark_bad(fault)
        if bad.faults and bad.step in self._steps_with_lost_batch:
            self._steps_with_lost_batch.remove(bad.step)

    def on_reread(self, rereading: Rereading) -> None:
        fault, cause, samples = rereading
        if cause == "collating":
            self._steps_spoiled_by_collating.add(fault.step)
        elif cause == "worker":
            for sample in samples:
                self._by_sample.pop(sample.key, None)
        else:  # the samples take the place of that step's rows
            self._by_row = {at: f for at, f in self._by_row.items() if f.step != fault.step}
            for sample in samples:
                self._by_sample.setdefault(sample.key, fault._replace(sample=sample))

    def findings(self, can_reread: bool) -> Iterator[Finding]:
        faults = [*self._by_sample.values(), *self._by_row.values()]
        recurring = self._recurrence.recurring()
        if not (faults or recurring):
            return
        recurring_samples = _in_order(each.sample for each in recurring)
        named = _in_order({s.key: s for s in _samples_in(faults) + recurring_samples}.values())
        evidence: dict[str, Any] = {
            "indices": [sample.index for sample in named],
            "recurring": [sample.index for sample in recurring_samples],
            "datasets": [sample.dataset for sample in named],
        }
        if any(sample.underlying for sample in named):
            evidence["underlying"] = [sample.underlying for sample in named]
        if faults:
            first = faults[0]
            evidence.update(input=first.input, value=first.value, positions=sorted(self._by_row))
        signs: list[Fault | _Recurring] = [*faults, *recurring]
        did_harm = any(sign.did_harm for sign in signs)
        sentences = [*self._observations(recurring), *self._advice(faults, did_harm, can_reread)]
        step, message = min(sign.step for sign in signs), " ".join(sentences)
        yield found(CHECK.code, "warning" if did_harm else "info", step, message, **evidence)

    def _mark_bad(self, fault: Fault) -> None:
        if len(self._by_sample) + len(self._by_row) >= _MAX_FAULTS:
            return
        if not (sample := fault.sample):
            self._by_row.setdefault((fault.step, fault.row), fault)
        elif (sample.dataset_number, sample.underlying) not in self._underlying:
            self._by_sample.setdefault(sample.key, fault)
            if sample.underlying:  # a reshuffled subset gives it under another index
                self._underlying.add((sample.dataset_number, sample.underlying))

    def _clear_empty(self, harmless: set[Emptiness]) -> None:
        for sample in _samples_in(f for f in self._by_sample.values() if f.emptiness in harmless):
            del self._by_sample[sample.key]
            self._underlying.discard((sample.dataset_number, sample.underlying))
        self._by_row = {at: f for at, f in self._by_row.items() if f.emptiness not in harmless}

    def _observations(self, recurring: list["_Recurring"]) -> Iterator[str]:
        for faults in _by_cause(self._by_sample.values()):
            yield f"{_what_they_held(faults, 'sample')}: {_named(_samples_in(faults))}."
        for faults in _by_cause(self._by_row.values()):
            places = joined(sorted((fault.step, fault.row) for fault in faults), _NAMED_ITEMS)
            yield f"{_what_they_held(faults, 'row')}: at (step, row) {places}."
            if (first := faults[0]).drawn:
                yield (
                    f"For step {first.step} the loader drew the indices "
                    f"{joined(first.drawn, _NAMED_ITEMS)}, but it may have reordered, dropped or "
                    "joined those samples."
                )
        if recurring:
            yield (
                f"Every batch with one of the {_named(each.sample for each in recurring)} was bad, "
                f"at least {min(each.bad_batches for each in recurring)} times each."
            )

    def _advice(self, faults: list[Fault], did_harm: bool, can_reread: bool) -> Iterator[str]:
        yield from dict.fromkeys(fault.emptiness.advice for fault in faults if fault.emptiness)
        are_all_empty = bool(faults) and all(fault.emptiness for fault in faults)
        if self._steps_spoiled_by_collating:
            steps = joined(sorted(self._steps_spoiled_by_collating), _NAMED_ITEMS)
            yield f"The samples of step {steps} are finite, so look at the collate function."
        elif not did_harm:
            yield "Those steps were applied whole, so the samples may be rare but sound."
        elif not are_all_empty:
            yield "If those values are errors, fix or drop the samples."
        if can_reread:
            purpose = "name them" if are_all_empty else "tell the data from the loader"
            yield f"findings(reread=True) reads them again, to {purpose}."
        if self._steps_with_lost_batch:
            steps = joined(self._steps_with_lost_batch, _NAMED_ITEMS)
            yield f"The batches of steps {steps} were already gone."


class _Recurring(NamedTuple):
    sample: Sample
    step: int  # of its first bad batch
    bad_batches: int
    did_harm: bool


class _Recurrence:
    """Finds the samples whose values look fine, but whose every batch has been bad."""

    def __init__(self) -> None:
        self._bad_counts: Counter[SampleKey] = Counter()
        self._first_steps: dict[SampleKey, int] = {}
        self._often_bad: dict[SampleKey, _Recurring] = {}
        self._batch_size = self._steps = self._unexplained_steps = 0

    def count_good_step(self, batches: list[Batch]) -> None:
        """A corrupt sample spoils every batch that it is in, so one good batch clears it."""
        self._steps += 1
        for batch in batches if self._bad_counts else ():
            for key in self._bad_counts.keys() & keys_of(batch):
                del self._bad_counts[key], self._first_steps[key]
                self._often_bad.pop(key, None)

    def count_unexplained_step(self, bad: BadStep) -> None:
        self._steps += 1
        if len(self._bad_counts) >= _MAX_COUNTED_SAMPLES:
            return
        drawn = {key: batch for batch in bad.batches for key in keys_of(batch)}
        self._unexplained_steps += 1
        self._batch_size = max(self._batch_size, len(drawn))
        self._bad_counts.update(drawn.keys())
        for key, batch in drawn.items():
            first_step = self._first_steps.setdefault(key, bad.step)
            if (count := self._bad_counts[key]) >= _MIN_BAD_BATCHES:
                sample = Sample.drawn_for(batch, key[1])
                self._often_bad[key] = _Recurring(sample, first_step, count, bad.did_harm)

    def recurring(self) -> list[_Recurring]:
        if not self._often_bad:
            return []
        chance, counted_samples = self._unexplained_steps / self._steps, len(self._bad_counts)
        unlikely = [
            each
            for each in self._often_bad.values()
            if counted_samples * chance ** (each.bad_batches - 1) < _MAX_EXPECTED_BY_CHANCE
        ]
        room = self._unexplained_steps * max(1, _MAX_SHARE_OF_A_BATCH * self._batch_size)
        return unlikely if sum(each.bad_batches for each in unlikely) <= room else []


def _samples_in(faults: Iterable[Fault]) -> list[Sample]:
    return [fault.sample for fault in faults if fault.sample]


def _by_cause(faults: Iterable[Fault]) -> list[list[Fault]]:
    groups = defaultdict(list)
    for fault in faults:
        groups[fault.emptiness and fault.emptiness.kind].append(fault)
    return list(groups.values())


def _what_they_held(faults: list[Fault], noun: str) -> str:
    first = faults[0]
    what = f"held non-finite or extreme values, such as {first.value:.4g} in {first.input}"
    if first.emptiness:
        what = first.emptiness.describe(first.value, len(faults))
    return f"{counted(len(faults), noun)} {what}"


def _named(samples: Iterable[Sample]) -> str:
    groups = itertools.groupby(_in_order(samples), lambda sample: sample.dataset_number)
    phrases: list[str] = []
    for group in [list(group) for _, group in groups][:_NAMED_DATASETS]:
        owner = "another loader's" if phrases else "the loader's"
        underlying = [sample.underlying for sample in group if sample.underlying]
        under = f" (that is, {joined(underlying, _NAMED_ITEMS)})" if underlying else ""
        indices = joined([sample.index for sample in group], _NAMED_ITEMS)
        noun = "index" if len(group) == 1 else "indices"
        phrases.append(f"{noun} {indices} of {owner} {group[0].dataset}{under}")
    return "; ".join(phrases)


def _in_order(samples: Iterable[Sample]) -> list[Sample]:
    def place(sample: Sample) -> tuple[int, int, str]:
        number, index = sample.key
        return (number, index, "") if isinstance(index, int) else (number, 0, repr(index))

    return sorted(samples, key=place)

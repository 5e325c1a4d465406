"""Which samples are corrupt: from their values, or else from their turning up in bad batches."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from pymonitor.capture.batches import Batch, indices_of
from pymonitor.checks.batch.empty_sequences import Emptiness
from pymonitor.checks.batch.samples import Sample, SampleKey, keys_of
from pymonitor.diagnosis.finding import counted, found
from pymonitor.records import Finding

_MAX_SAMPLES = 1000
_MAX_SUSPECTS = 20_000
_RECURRING = 3
_Where = TypeVar("_Where")


class Fault(NamedTuple):
    """An unusual value in a batch."""

    step: int
    input: str
    row: int
    value: float
    did_harm: bool  # or else the guard took the step for a sound one
    emptiness: Emptiness | None = None  # if the row is not corrupt, but holds nothing


class BadSamples:
    def __init__(self) -> None:
        self._corrupt: dict[SampleKey, tuple[Sample, Fault]] = {}
        self._underlying: set[tuple[int, str | None]] = set()
        # By step and row, where the sample is not certain, with the indices drawn for its batch.
        self._rows: dict[tuple[int, int], tuple[list[Hashable], Fault]] = {}
        self._strikes: Counter[SampleKey] = Counter()
        self._first_strike: dict[SampleKey, int] = {}
        self._struck_often: dict[SampleKey, tuple[Sample, bool]] = {}  # and whether it did harm
        self._batch_size = self._steps = self._unexplained_steps = 0
        self.steps_unseen: list[int] = []
        self.steps_spoiled_by_collating: set[int] = set()

    def convict(self, fault: Fault, batch: Batch, sample: Sample | None) -> None:
        if len(self._corrupt) + len(self._rows) >= _MAX_SAMPLES:
            return
        if sample and (sample.key[0], sample.underlying) not in self._underlying:
            self._corrupt.setdefault(sample.key, (sample, fault))
            if sample.underlying:  # a reshuffled subset gives it under another index
                self._underlying.add((sample.key[0], sample.underlying))
        elif not sample:
            self._rows.setdefault((fault.step, fault.row), (indices_of(batch), fault))

    def identify(self, fault: Fault, samples: list[Sample]) -> None:
        """Puts the samples in the place of that step's rows."""
        self._rows = {place: row for place, row in self._rows.items() if place[0] != fault.step}
        for sample in samples:
            self._corrupt.setdefault(sample.key, (sample, fault))

    def acquit(self, sample: Sample) -> None:
        self._corrupt.pop(sample.key, None)

    def acquit_empty(self, harmless: set[Emptiness]) -> None:
        for key, (sample, fault) in list(self._corrupt.items()):
            if fault.emptiness in harmless:
                del self._corrupt[key]
                self._underlying.discard((key[0], sample.underlying))
        self._rows = {at: row for at, row in self._rows.items() if row[1].emptiness not in harmless}

    def count_good_step(self, batches: list[Batch]) -> None:
        """A corrupt sample spoils every batch that it is in, so one good batch clears it."""
        self._steps += 1
        for batch in batches if self._strikes else ():
            for key in self._strikes.keys() & keys_of(batch):
                del self._strikes[key], self._first_strike[key]
                self._struck_often.pop(key, None)

    def count_unexplained_step(self, step: int, batches: list[Batch], did_harm: bool) -> None:
        drawn = {key: batch for batch in batches for key in keys_of(batch)}
        if not self._corrupt.keys().isdisjoint(drawn):
            return
        self._steps += 1
        if len(self._strikes) < _MAX_SUSPECTS:
            self._unexplained_steps += 1
            self._batch_size = max(self._batch_size, len(drawn))
            self._strikes.update(drawn.keys())
            for key, batch in drawn.items():
                self._first_strike.setdefault(key, step)
                if self._strikes[key] >= _RECURRING:
                    self._struck_often[key] = Sample.at(batch, key[1]), did_harm

    def finding(self, can_reread: bool) -> Finding | None:
        recurring = self._recurring()
        faults = [fault for _, fault in (*self._corrupt.values(), *self._rows.values())]
        steps = [fault.step for fault in faults] + [self._first_strike[s.key] for s in recurring]
        if not steps:
            return None
        corrupt = [sample for sample, _ in self._corrupt.values()]
        named = _in_order({sample.key: sample for sample in corrupt + recurring}.values())
        evidence: dict[str, Any] = {
            "indices": [sample.key[1] for sample in named],
            "recurring": [sample.key[1] for sample in _in_order(recurring)],
            "datasets": [sample.dataset for sample in named],
        }
        if any(sample.underlying for sample in named):
            evidence["underlying"] = [sample.underlying for sample in named]
        if faults:
            evidence.update(
                input=faults[0].input, value=faults[0].value, positions=sorted(self._rows)
            )
        did_harm = any(fault.did_harm for fault in faults) or any(
            self._struck_often[sample.key][1] for sample in recurring
        )
        message = " ".join(self._sentences(recurring, did_harm, can_reread))
        return found(
            "bad_samples", "warning" if did_harm else "info", min(steps), message, **evidence
        )

    def _sentences(
        self, recurring: list[Sample], did_harm: bool, can_reread: bool
    ) -> Iterable[str]:
        for group in _by_cause(self._corrupt.values()):
            samples, fault = [sample for sample, _ in group], group[0][1]
            yield f"{_held(len(samples), 'sample', fault)}: {_named(samples)}."
        for rows in _by_cause(self._rows.values()):
            (drawn, fault), places = rows[0], sorted((f.step, f.row) for _, f in rows)
            yield f"{_held(len(rows), 'row', fault)}: at (step, row) {_listed(places)}."
            if drawn:
                yield (
                    f"For step {fault.step} the loader drew the indices {_listed(drawn)}, but it "
                    "may have reordered, dropped or joined those samples."
                )
        if recurring:
            strikes = min(self._strikes[sample.key] for sample in recurring)
            yield (
                f"Every batch with one of the {_named(recurring)} was bad, at least {strikes} "
                "times each."
            )
        causes = [fault.emptiness for _, fault in (*self._corrupt.values(), *self._rows.values())]
        yield from dict.fromkeys(cause.advice for cause in causes if cause)
        if self.steps_spoiled_by_collating:
            steps = _listed(sorted(self.steps_spoiled_by_collating))
            yield f"The samples of step {steps} are finite, so look at the collate function."
        elif did_harm and not (causes and all(causes)):
            yield "If those values are errors, fix or drop the samples."
        elif not did_harm:
            yield "Those steps were applied whole, so the samples may be rare but sound."
        if can_reread:
            purpose = "name them" if causes and all(causes) else "tell the data from the loader"
            yield f"findings(reread=True) reads them again, to {purpose}."
        if self.steps_unseen:
            yield f"The batches of steps {_listed(self.steps_unseen)} were already gone."

    def _recurring(self) -> list[Sample]:
        if not self._struck_often:
            return []
        # How many innocent suspects would be expected to have this many strikes by chance.
        chance, suspects = self._unexplained_steps / self._steps, len(self._strikes)
        keys = [k for k in self._struck_often if suspects * chance ** (self._strikes[k] - 1) < 0.2]
        # With no shuffling, whole batches recur, and their samples cannot be told apart.
        total = sum(map(self._strikes.__getitem__, keys))
        is_apart = total <= self._unexplained_steps * max(1, self._batch_size / 4)
        return [self._struck_often[key][0] for key in keys] if is_apart else []


def _by_cause(entries: Iterable[tuple[_Where, Fault]]) -> list[list[tuple[_Where, Fault]]]:
    groups = defaultdict(list)
    for where, fault in entries:
        groups[fault.emptiness and fault.emptiness.kind].append((where, fault))
    return list(groups.values())


def _held(count: int, noun: str, fault: Fault) -> str:
    what = f"held non-finite or extreme values, such as {fault.value:.4g} in {fault.input}"
    if fault.emptiness:
        what = fault.emptiness.describe(fault.value, count)
    return f"{counted(count, noun)} {what}"


def _named(samples: list[Sample]) -> str:
    by_dataset = [
        list(part) for _, part in itertools.groupby(_in_order(samples), lambda s: s.key[0])
    ]
    phrases = []
    for count, part in enumerate(by_dataset[:5]):
        owner = "another loader's" if count else "the loader's"
        underlying = [sample.underlying for sample in part if sample.underlying]
        under = f" (that is, {_listed(underlying)})" if underlying else ""
        indices = _listed([sample.key[1] for sample in part])
        noun = "index" if len(part) == 1 else "indices"
        phrases.append(f"{noun} {indices} of {owner} {part[0].dataset}{under}")
    return "; ".join(phrases)


def _in_order(samples: Iterable[Sample]) -> list[Sample]:
    def place(sample: Sample) -> tuple[int, int, str]:
        number, index = sample.key
        return (number, index, "") if isinstance(index, int) else (number, 0, repr(index))

    return sorted(samples, key=place)


def _listed(items: Sequence[Any]) -> str:
    more = f" and {len(items) - 10} more" if len(items) > 10 else ""
    return ", ".join(map(str, items[:10])) + more

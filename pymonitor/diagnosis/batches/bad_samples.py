"""Which samples are corrupt: from their values, or else from their turning up in bad batches."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from pymonitor.diagnosis.finding import counted, found
from pymonitor.formats.curve import Floats
from pymonitor.records import Finding

_EXTREME = 30  # times the usual magnitude
_MAX_SAMPLES = 1000
_MAX_SUSPECTS = 20_000


class BadSamples:
    def __init__(self) -> None:
        self._usual: dict[str, list[float]] = {}
        # By dataset index, or by step and position where the loader tells none.
        self._corrupt: dict[Hashable, tuple[int, str, float]] = {}
        self._placed: set[Hashable] = set()
        self._strikes: Counter[Hashable] = Counter()
        self._first_strike: dict[Hashable, int] = {}
        self._batch_size = self._steps = self._unexplained_steps = 0
        self.steps_unseen: list[int] = []

    def learn(self, name: str, values: Floats) -> None:
        peaks = _peaks(values)
        self._usual.setdefault(name, []).append(np.sort(peaks)[int(0.8 * len(peaks))])

    def inspect(self, name: str, values: Floats) -> dict[int, float]:
        """The position and the magnitude of each corrupt sample."""
        peaks, usual = _peaks(values), self._usual.get(name, [])
        finite = [peak for peak in usual if np.isfinite(peak)]
        if len(usual) > 2 and len(finite) < len(usual) / 2:
            return {}  # padded with NaN, or masked with infinities
        references = [np.median(finite)] if finite else []
        if len(ordinary := peaks[np.isfinite(peaks)]) >= 4:
            references.append(np.median(ordinary))
        limit = _EXTREME * max(references, default=0) or np.finfo(float).max
        return {int(row): float(peaks[row]) for row in np.flatnonzero(~(peaks <= limit))}

    def convict(self, step: int, index: Hashable, position: int, name: str, value: float) -> None:
        if len(self._corrupt) < _MAX_SAMPLES:
            if index is None:
                self._placed.add(index := (step, position))
            self._corrupt.setdefault(index, (step, name, value))

    def acquit(self, index: Hashable) -> None:
        self._corrupt.pop(index, None)

    @property
    def has_suspects(self) -> bool:
        return bool(self._strikes)

    def count_good_step(self, indices: Sequence[Hashable]) -> None:
        """A corrupt sample spoils every batch that it is in, so one good batch clears it."""
        self._steps += 1
        for index in indices:
            if self._strikes.pop(index, None):
                del self._first_strike[index]

    def count_unexplained_step(self, step: int, indices: Sequence[Hashable]) -> None:
        self._steps += 1
        if len(self._strikes) < _MAX_SUSPECTS:
            self._unexplained_steps += 1
            self._batch_size = max(self._batch_size, len(indices))
            self._strikes.update(set(indices))
            for index in indices:
                self._first_strike.setdefault(index, step)

    def is_known(self, indices: Sequence[Hashable]) -> bool:
        return not self._corrupt.keys().isdisjoint(indices)

    def finding(self, may_be_flaky: bool) -> Finding | None:
        recurring = self._recurring()
        steps = [step for step, _, _ in self._corrupt.values()]
        steps += map(self._first_strike.__getitem__, recurring)
        if not steps:
            return None
        sentences = []
        evidence: dict[str, Any] = {}
        known = _sorted([index for index in self._corrupt if index not in self._placed])
        if self._corrupt:
            _, name, value = next(iter(self._corrupt.values()))
            evidence = {"input": name, "value": value, "positions": _sorted(list(self._placed))}
            which = (
                f"dataset indices {_listed(known)}"
                if known
                else f"at (step, position in the batch) {_listed(evidence['positions'])}"
            )
            sentences.append(
                f"{counted(len(self._corrupt), 'sample')} held non-finite or extreme values, such "
                f"as {value:.4g} in {name}: {which}."
            )
        if recurring:
            sentences.append(
                f"Every batch with one of the dataset indices {_listed(recurring)} was bad, at "
                f"least {min(map(self._strikes.__getitem__, recurring))} times each."
            )
        sentences.append("Fix or drop those samples.")
        if may_be_flaky:
            sentences.append("findings(reread=True) tells whether the loader is at fault instead.")
        if self.steps_unseen:
            sentences.append(
                f"The batches of steps {_listed(self.steps_unseen)} were already gone."
            )
        return found(
            "bad_samples",
            "warning",
            min(steps),
            " ".join(sentences),
            indices=_sorted([*{*known, *recurring}]),
            recurring=recurring,
            **evidence,
        )

    def _recurring(self) -> list[Any]:
        if not self._strikes:
            return []
        # How many innocent suspects would be expected to have this many strikes by chance.
        chance, suspects = self._unexplained_steps / self._steps, len(self._strikes)
        recurring = [
            index
            for index, strikes in self._strikes.items()
            if strikes >= 3 and suspects * chance ** (strikes - 1) < 0.2
        ]
        # With no shuffling, whole batches recur, and their samples cannot be told apart.
        total = sum(map(self._strikes.__getitem__, recurring))
        is_apart = total <= self._unexplained_steps * max(1, self._batch_size / 4)
        return _sorted(recurring) if is_apart else []


def _peaks(values: Floats) -> Floats:
    peaks: Floats = np.abs(values).reshape(len(values), -1).max(axis=1)
    return peaks


def _sorted(indices: list[Any]) -> list[Any]:
    return sorted(indices, key=lambda i: (0, i, "") if isinstance(i, int) else (1, 0, repr(i)))


def _listed(items: Sequence[Any]) -> str:
    more = f" and {len(items) - 10} more" if len(items) > 10 else ""
    return ", ".join(map(str, items[:10])) + more

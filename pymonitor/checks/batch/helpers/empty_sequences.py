"""Which empty rows of a batch of sequences made its step non-finite.

Many models take such rows in their stride, so one is blamed only if no good step has had its like.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from pymonitor.capture.batches import Batch
from pymonitor.capture.tokens import EmptyRows, Kind

_Extent = Literal["step", "batch", "row"]
# A step may have several, of which the first is the surest cause.
_EXTENTS: tuple[_Extent, ...] = ("step", "batch", "row")
_OF_LABELS = ("ignored", "shifted")
_WORDS: dict[Kind, str] = {
    "masked": "was wholly masked in {input}",
    "empty": "was an empty sequence in {input}",
    "zeros": "had only zeros in {input}, like an empty or wholly masked sequence",
    "ones": "had only ones in {input}, like a wholly masked sequence",
    "constant": "had only the token {value} in {input}, like a sequence that is all padding",
    "ignored": "had every label ignored (-100) in {input}",
    "shifted": "had every label after the first ignored (-100) in {input}",
}


class Emptiness(NamedTuple):
    input: str
    kind: Kind
    extent: _Extent

    def describe(self, value: float, count: int = 1) -> str:
        words = _WORDS[self.kind]
        if count > 1:
            words = words.replace("was an empty sequence", "were empty").replace("was ", "were ")
        return words.format(input=self.input, value=int(value))

    @property
    def advice(self) -> str:
        if self.kind not in _OF_LABELS:
            return (
                "That is the likely cause, since a softmax or a mean over no positions is NaN. "
                "Drop such samples."
            )
        cause = "A mean over no labels is 0/0."
        if self.extent == "row":
            cause = "If the loss takes a mean within each sample, that is 0/0, and the cause."
        return f"{cause} Drop such samples, or see whether truncation cuts off their labels."


class EmptySequences:
    def __init__(self) -> None:
        self._harmless: set[Emptiness] = set()
        self._has_seen_good_step = False

    def learn(self, batches: list[Batch]) -> set[Emptiness]:
        """From a step that went well. Returns what has only now turned out to be harmless."""
        self._has_seen_good_step = True
        new = {emptiness for emptiness, _, _ in _found_in(batches)} - self._harmless
        self._harmless |= new
        return new

    def blame(
        self, batches: list[Batch], is_loss_finite: bool
    ) -> list[tuple[Emptiness, Batch, EmptyRows]]:
        candidates = [
            (emptiness, batch, empty)
            for emptiness, batch, empty in _found_in(batches)
            if emptiness not in self._harmless
            and not (is_loss_finite and emptiness.kind in _OF_LABELS)
            # Only a good step can show that these are not what every batch holds.
            and (self._has_seen_good_step or emptiness.kind not in ("zeros", "ones", "constant"))
        ]
        surest = min((emptiness for emptiness, _, _ in candidates), key=_rank, default=None)
        return [candidate for candidate in candidates if candidate[0] == surest]


def lack_of_labels(batches: list[Batch]) -> Emptiness | None:
    """If no sample of the step has one."""
    found = (emptiness for emptiness, _, _ in _found_in(batches))
    return next((e for e in found if e.extent == "step" and e.kind in _OF_LABELS), None)


def _rank(emptiness: Emptiness) -> tuple[int, int]:
    return _EXTENTS.index(emptiness.extent), list(_WORDS).index(emptiness.kind)


def _found_in(batches: list[Batch]) -> Iterator[tuple[Emptiness, Batch, EmptyRows]]:
    """At each extent that it reaches, since a loss may be a mean over any of them."""
    found = [(batch, empty) for batch in batches for empty in batch.empty_rows]
    whole = [empty[:2] for _, empty in found if len(empty.rows) == empty.of]
    for batch, empty in found:
        yield Emptiness(empty.input, empty.kind, "row"), batch, empty
        if len(empty.rows) == empty.of:
            yield Emptiness(empty.input, empty.kind, "batch"), batch, empty
            if whole.count(empty[:2]) == len(batches):
                yield Emptiness(empty.input, empty.kind, "step"), batch, empty

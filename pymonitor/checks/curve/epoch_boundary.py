"""The loss jumps on the first or the last step of each epoch."""

from dataclasses import dataclass

from pymonitor.diagnosis.evidence import LISTED_STEPS, Context, Evidence, Words, words
from pymonitor.diagnosis.registry import Check
from pymonitor.diagnosis.view import RunView

CHECK = Check(
    code="epoch_boundary",
    reads=("curve",),
    headline="the loss jumps between epochs",
    advice="Look at how an epoch ends and begins",
    role="symptom",
    precedence=250,
    once_per=("position",),
)

_CAUSES = {
    "micro_batches": (
        "micro-batches",
        "Micro-batches left over at an epoch's end go into another update: count them across "
        "epochs, or step on the remainder and divide by its true number.",
    ),
    "batch_size": (
        "samples a batch",
        "A very small batch is noisy, above all through BatchNorm: pass drop_last=True. A very "
        "large one shows in a summed loss: take the mean.",
    ),
    "length": (
        "positions a sample",
        "The data is ordered by length and the loss is a sum: divide it by the number of tokens, "
        "and shuffle.",
    ),
}
_NOTHING_DIFFERS = (
    "Nothing recorded differs there. Suspect the order of the data, or a logged running average "
    "that is reset."
)


@dataclass(frozen=True)
class EpochBoundary(Evidence):
    position: str
    ratio: float
    count: int
    steps: tuple[int, ...]
    differences: dict[str, tuple[float, float]]

    def describe(self, context: Context) -> Words:
        causes: list[str | Words] = []
        for name, (at_edge, usual) in self.differences.items():
            unit, advice = _CAUSES[name]
            sentence = f"That step has {at_edge:g} {unit} against {usual:g} before it. {advice}"
            causes.append(Words(sentence, {name: {"at_edge": at_edge, "usual": usual}}))
        return words(
            f"The loss jumps about {self.ratio:.2g} times on the {self.position} step of each "
            f"epoch ({self.count} epochs seen).",
            *(causes or [_NOTHING_DIFFERS]),
            position=self.position,
            ratio=self.ratio,
            steps=self.steps,
        )


def detect(run: RunView, earlier: list[EpochBoundary]) -> list[EpochBoundary]:
    found = {each.position: each for each in earlier}
    for position, rows, ratio, differences in run.edge_jumps:
        steps = run.logged_losses.curve["step"][rows].astype(int)
        listed, count = [], 0
        if known := found.get(position):
            listed, count, steps = (
                list(known.steps),
                known.count,
                steps[steps >= run.settled_before],
            )
        steps = steps[steps < run.open_from]
        if listed := (listed + steps.tolist())[:LISTED_STEPS]:
            found[position] = EpochBoundary(
                listed[0],
                "warning" if differences or (known and known.differences) else "info",
                position,
                ratio,
                count + len(steps),
                tuple(listed),
                differences or (known.differences if known else {}),
            )
    return list(found.values())

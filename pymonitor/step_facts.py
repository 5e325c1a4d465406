"""What is seen around a step, and goes with its record to diagnosis."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pymonitor.policy import WayIn


class BatchFacts(NamedTuple):
    """What `track` learned about a step. docs/reference.md describes the fields."""

    epoch: int
    batches: int
    wait: float
    samples: int | None = None
    length: int | None = None
    shapes: list[list[int]] | None = None


class Vitals(NamedTuple):
    """An occasional look at the process. docs/reference.md describes the fields."""

    hooks: int
    hooked: str | None = None
    anomaly: bool | None = None
    device_memory: int | None = None
    memory: int | None = None


class Drift(NamedTuple):
    """How the replicas' weights compare. docs/reference.md describes the fields."""

    drifted: int
    compared: int
    drift: float
    drifted_most: str | None = None


class Rounding(NamedTuple):
    """How much of an update was rounded away. docs/reference.md describes the fields."""

    lost_share: float
    lost_dtype: str
    lost_most: str
    lost_at_lr: float
    below_initial_lr: bool | None = None


class Guess(NamedTuple):
    """How a recent batch's loss compares with a blind guess's. See docs/reference.md."""

    guess_loss: float
    model_loss: float
    loss_factor: float


class Agreement(NamedTuple):
    """What a sample of two recent gradients showed. docs/reference.md describes the fields."""

    agreement: float
    zero_gradients: float


WAY_IN_FIELDS: dict[WayIn, str] = {"block": "in_block", "command": "under_command"}


def way_in_of(fields: Container[str]) -> WayIn:
    """From the names of a step's fields."""
    return next((way_in for way_in, name in WAY_IN_FIELDS.items() if name in fields), "wrapper")


@dataclass(slots=True)
class StepFacts:
    """What was seen around a step, for diagnosis. docs/reference.md describes the fields."""

    tracked: BatchFacts | None = None
    vitals: Vitals | None = None
    seconds: float | None = None
    lr: list[float | None] | None = None
    batches_id: int = 0  # the number under which diagnosis finds the step's batches
    unguarded: bool = False  # `pymonitor run` only watched, so a skip is a loss scaler's
    rewind: dict[str, int] | None = None  # one that was kept or undone after the previous step
    drift: Drift | None = None
    rounding: Rounding | None = None
    shared_input: float | None = None
    guess: Guess | None = None
    agreement: Agreement | None = None
    takes_turn: bool = False  # the loss before this one was another optimizer's
    resume: dict[str, Any] | None = None  # the fields of a `Resume`
    scale_invariant: bool = False  # said of the optimizer on the steps that have `vitals`
    way_in: WayIn = "wrapper"  # likewise
    under_deepspeed: bool = False  # so a skip is DeepSpeed's, and no guard can be turned on
    fingerprint: Any = field(default=None, compare=False)  # a `StepFingerprint`, for its own file

    def as_fields(self) -> dict[str, Any]:
        """As steps.jsonl and pickles hold them."""
        fields: dict[str, Any] = {} if self.seconds is None else {"seconds": self.seconds}
        if self.lr:
            fields["lr"] = self.lr
        if self.unguarded:
            fields["unguarded"] = True
        if self.under_deepspeed:
            fields["under_deepspeed"] = True
        if self.takes_turn:
            fields["takes_turn"] = True
        if self.scale_invariant:
            fields["scale_invariant"] = True
        if self.way_in != "wrapper":
            fields[WAY_IN_FIELDS[self.way_in]] = True
        if self.rewind:
            fields["rewind"] = self.rewind
        if self.resume:
            fields["resume"] = self.resume
        if self.shared_input:
            fields["shared_input"] = self.shared_input
        for part in (
            self.tracked,
            self.vitals,
            self.drift,
            self.rounding,
            self.guess,
            self.agreement,
        ):
            if part:
                pairs = zip(part._fields, part, strict=True)
                fields |= {name: value for name, value in pairs if value is not None}
        return fields

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "StepFacts":
        def part(kind: Any) -> Any:
            return kind(*map(fields.get, kind._fields)) if kind._fields[0] in fields else None

        return cls(
            part(BatchFacts),
            part(Vitals),
            fields.get("seconds"),
            fields.get("lr"),
            unguarded="unguarded" in fields,
            rewind=fields.get("rewind"),
            resume=fields.get("resume"),
            drift=part(Drift),
            rounding=part(Rounding),
            shared_input=fields.get("shared_input"),
            guess=part(Guess),
            agreement=part(Agreement),
            takes_turn="takes_turn" in fields,
            scale_invariant="scale_invariant" in fields,
            way_in=way_in_of(fields),
            under_deepspeed="under_deepspeed" in fields,
        )

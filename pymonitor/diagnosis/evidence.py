"""What a check of the curve returns, and what it is given when that is put into words."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeVar

from pymonitor.diagnosis.curve import Curve, Rows
from pymonitor.policy import WayIn, how_to_set
from pymonitor.records import SEVERITIES, Finding, Severity

# A finding lists no more steps than this, however often its trouble came.
LISTED_STEPS = 100


class Words(NamedTuple):
    message: str
    figures: dict[str, Any]  # the finding's `evidence`


def words(*parts: str | Words | None, **figures: Any) -> Words:
    """Joins sentences, and gathers the figures that come with them."""
    said = [Words(part, {}) if isinstance(part, str) else part for part in parts if part]
    for each in said:
        figures |= each.figures
    return Words(" ".join(each.message for each in said if each.message), figures)


@dataclass(frozen=True)
class Evidence:
    """A check's subclass adds its figures. It must hold no rows, since it outlasts them."""

    step: int
    severity: Severity

    # Whether it tells of a spike, a rise or a standstill of the loss.
    is_about_the_loss: ClassVar[bool] = False
    # Whether later steps can still change it, so that the rows around its onset must be kept.
    is_open_ended: ClassVar[bool] = False

    def describe(self, context: "Context") -> Words | None:
        """`None` if it does not come to a finding yet."""
        raise NotImplementedError

    def explain(self, step: int, said: Words) -> Words | None:
        """What is left to say of a spike or a rise of the loss at that step, given this."""
        return said


_Evidence = TypeVar("_Evidence", bound=Evidence)


@dataclass(frozen=True)
class Context:
    """All else that is known of the run, so that one finding can point to another."""

    evidence: Sequence[Evidence]  # by the precedence of their checks
    observed: Sequence[Finding]  # what the batches, the loop and the rewind showed
    way_in: WayIn
    can_guard: bool  # if not, no setting of a policy can be advised

    def how_to_set(self, name: str, value: str | float) -> str:
        return how_to_set(name, value, self.way_in)

    @cached_property
    def gravest_about_the_loss(self) -> Evidence | None:
        return max((e for e in self.evidence if e.is_about_the_loss), key=gravity, default=None)

    @cached_property
    def bad_samples(self) -> list[Finding]:
        return [finding for finding in self.observed if finding.code == "bad_samples"]

    @cached_property
    def steps_with_bad_samples(self) -> set[int]:
        places = (place for f in self.bad_samples for place in f.evidence.get("positions", ()))
        return {step for step, _ in places} | {finding.step for finding in self.bad_samples}


def gravity(evidence: Evidence) -> int:
    return SEVERITIES.index(evidence.severity)


def of_type(kind: type[_Evidence], evidence: Iterable[Evidence]) -> list[_Evidence]:
    return [each for each in evidence if isinstance(each, kind)]


def listed_steps(earlier: tuple[int, ...], curve: Curve, rows: Rows) -> tuple[int, ...]:
    return (*earlier, *map(curve.step_at, rows[:LISTED_STEPS]))[:LISTED_STEPS]


def brought_up_to_date(
    earlier: Sequence[_Evidence], now: Iterable[_Evidence | None]
) -> list[_Evidence]:
    """For a trouble that is told once. It keeps its first step, and more steps never dilute it."""
    latest = max([*filter(None, now), *earlier], key=gravity, default=None)
    if latest is None:
        return []
    return [replace(latest, step=earlier[0].step) if earlier else latest]

"""A hook is registered again and again, and never removed."""

from dataclasses import dataclass

from pymonitor.diagnosis import vitals
from pymonitor.diagnosis.curve import Curve
from pymonitor.diagnosis.evidence import Context, Evidence, Words, brought_up_to_date, words
from pymonitor.diagnosis.registry import Check
from pymonitor.diagnosis.view import RunView

CHECK = Check(
    code="hook_leak",
    reads=("curve",),
    headline="hooks are piling up",
    advice="Register each hook once",
    role="symptom",
    precedence=300,
)


@dataclass(frozen=True)
class HookLeak(Evidence):
    where: str
    growth: vitals.HookGrowth

    def describe(self, context: Context) -> Words:
        _, last_step, before, after = self.growth
        return words(
            f"The hooks on {self.where} have grown from {before} to {after} by step {last_step}, "
            "and each runs on every step. Register hooks once, before the loop, or call remove() "
            "on the handle.",
            where=self.where,
            hooks=after,
        )


def detect(run: RunView, earlier: list[HookLeak]) -> list[HookLeak]:
    return brought_up_to_date(earlier, map(_find, (run.curve, run.recent)))


def _find(curve: Curve) -> HookLeak | None:
    if not (growth := vitals.hook_growth(curve)):
        return None
    where = curve.details.get(growth.last_step, {}).get("hooked", "one tensor or module")
    return HookLeak(growth.first_step, "warning", where, growth)

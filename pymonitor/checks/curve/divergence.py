"""The loss rose and did not come back.

`diagnosis/rise_grades.py` says how grave a rise is, since the spikes depend on that too.
"""

from dataclasses import dataclass, replace

import numpy as np

from pymonitor import _rule
from pymonitor.diagnosis import first_layers, let_through
from pymonitor.diagnosis.curve import Curve
from pymonitor.diagnosis.evidence import Context, Evidence, Words, gravity, words
from pymonitor.diagnosis.finding import counted
from pymonitor.diagnosis.first_layers import FirstLayers
from pymonitor.diagnosis.losses import FIRST_ROWS, NOISE_ROWS
from pymonitor.diagnosis.rate_change import RateChange
from pymonitor.diagnosis.registry import Check, Summary
from pymonitor.diagnosis.rise import Rise
from pymonitor.diagnosis.rise_grades import Grade, Shape
from pymonitor.diagnosis.view import RunView
from pymonitor.records import Finding

CHECK = Check(
    code="divergence",
    reads=("curve",),
    headline="the loss rose at step {step} and has not come back",
    advice="Check a held-out metric",
    role="failure",
    precedence=220,
    once_per=("step",),
    is_event=True,
    onset_may_move=True,
)


_SETTING = 'Policy(on_divergence="rewind")'
_EXPLANATIONS: dict[Shape | None, str] = {
    "slight": "If the data or the schedule changed here, that would explain it.",
    "unsure": "The curve cannot tell a fault from a change of task, so check a held-out metric.",
    "stages": "It rose in steps and held steady between them, as in a curriculum.",
    "rare_batches": "That is the loss of a typical batch. Rare batches with a far larger loss "
    "outweigh it, and fitting them would explain the rise.",
    "relearning": "It has regained most of the jump, as after a change of data or of the loss.",
    "never_fell": "It had made no lasting fall before. The loss of a GAN, a policy or a warm-up "
    "can rise like this while all is well, so check a held-out metric.",
}


@dataclass(frozen=True)
class Divergence(Evidence):
    shape: Shape | None
    level: float
    peak: float
    final: float
    highest_final: float  # of every look at it
    is_early: bool
    is_sudden: bool
    warning_step: int | None  # from which the gradient norm was high
    rate_change: RateChange | None
    layers: FirstLayers | None
    has_rewinds: bool
    rewind_step: int | None

    is_about_the_loss = is_open_ended = True

    @property
    def halfway(self) -> float:
        """A loss below this has come back, and a rise from below it is this same one."""
        return (self.level + self.highest_final) / 2

    def describe(self, context: Context) -> Words:
        return words(
            f"The loss rose from {self.level:.4g} and has not come back: it is now "
            f"{self.final:.4g}.",
            self._warning(),
            self.rate_change.describe() if self.rate_change else None,
            self._advice() if self.severity == "error" else self._explanation(),
            self.layers.describe() if self.layers else None,
            self._about_rewinding(),
            let_through.told_by(self, context),
            level=self.level,
            peak=self.peak,
            final=self.final,
            warning_step=self.warning_step,
        )

    def _warning(self) -> str:
        if self.warning_step is None or self.severity == "info":
            return ""
        lead = counted(self.step - self.warning_step, "step")
        return f"The gradient norm gave warning from step {self.warning_step}, {lead} earlier."

    def _explanation(self) -> str:
        has_cause = self.rate_change and self.rate_change.is_likely_cause
        return "" if has_cause else _EXPLANATIONS.get(self.shape, "")

    def _advice(self) -> str:
        first_sign = self.step if self.warning_step is None else self.warning_step
        if self.rate_change:
            step = min(first_sign, self.rate_change.step)
            return f"Go back to a checkpoint before step {step} and lower the learning rate."
        if self.is_early:
            return "So early, suspect unnormalised inputs, or too high a rate with no warm-up."
        go_back = f"Go back to a checkpoint before step {first_sign}."
        if not self.is_sudden:
            return (
                f"{go_back} Too high a learning rate is the usual cause of trouble that builds up."
            )
        if self.layers and self.layers.source == "weights":
            return go_back
        return f"{go_back} The rise was sudden, and the curve does not show its cause."

    def _about_rewinding(self) -> str | Words:
        if self.has_rewinds or self.severity == "info":
            return ""
        if (step := self.rewind_step) is None:
            return f"{_SETTING} can go back to earlier weights if a rise gets worse than this."
        sentence = f"{_SETTING} would have considered earlier weights after step {step}."
        return words(sentence, rewind_step=step)


def detect(run: RunView, earlier: list[Divergence]) -> list[Divergence]:
    """Thinned rows blur a rise, so one that has not come back keeps its step and its gravity."""
    now = [_measure(run, rise, grade) for rise, grade in run.rises_and_spikes.rises]
    if not (earlier and len(run.losses)):
        return now
    final = now[-1].final if now else float(np.median(run.losses.values[-NOISE_ROWS:]))
    standing = [each for each in earlier if final > each.halfway]
    new = [_measure(run, rise, grade) for rise, grade in run.new_rises.rises] if standing else []
    for rise in (*new, *now):
        if not standing or gravity(rise) > gravity(standing[-1]):
            if standing and rise.level < standing[-1].halfway:
                known = standing.pop()
                rise = replace(
                    known, severity=rise.severity, shape=rise.shape, rewind_step=rise.rewind_step
                )
            standing.append(rise)
    peak = max((rise.peak for rise in now), default=final)
    return [
        replace(
            each,
            final=final,
            highest_final=max(each.highest_final, final),
            peak=max(each.peak, peak),
        )
        for each in standing
    ]


def _measure(run: RunView, rise: Rise, grade: Grade) -> Divergence:
    warning_step = None if rise.warning_row is None else rise.losses.curve.step_at(rise.warning_row)
    return Divergence(
        rise.step,
        grade.severity,
        grade.shape,
        rise.excursion.level,
        rise.excursion.peak,
        rise.final,
        highest_final=rise.final,
        is_early=rise.excursion.start < FIRST_ROWS,
        is_sudden=warning_step is None and rise.jumps > 0,
        warning_step=warning_step,
        rate_change=rise.rate_change,
        layers=first_layers.find(
            run.without_fault_skips, warning_step or rise.step, rise.step, None
        ),
        has_rewinds=bool(run.rewinds),
        rewind_step=None if grade.severity == "info" else _first_alarm(run.curve, rise.step),
    )


def _first_alarm(curve: Curve, since: int) -> int | None:
    """The step after which the rewind would have acted."""
    steps = np.stack([curve["loss"], curve["grad_norm"], np.nan_to_num(curve["lr"])], axis=1)
    troubles = np.zeros(len(curve))
    _rule.replay_alarms(steps, troubles)
    alarms = np.flatnonzero((troubles > 0) & (curve["step"] >= since))
    return curve.step_at(alarms[0]) if alarms.size else None


def summarize(finding: Finding) -> Summary:
    headline, advice = CHECK.summary(finding)
    evidence = finding.evidence
    if "column" in evidence:
        return Summary(headline.replace("the loss", repr(evidence["column"])), advice)
    if finding.severity == "error":
        headline = f"it diverged at step {finding.step} and has not recovered"
        advice = "Try a lower learning rate or check the data"
    return Summary(headline, first_layers.advice_from(evidence) or advice)

"""The loss rose and did not come back.

`diagnosis/rise_grades.py` says how grave a rise is, since the spikes depend on that too.
"""

from dataclasses import dataclass, replace

import numpy as np

from pymonitor.diagnosis import first_layers, let_through
from pymonitor.diagnosis.evidence import Context, Evidence, Words, gravity, words
from pymonitor.diagnosis.finding import counted
from pymonitor.diagnosis.first_layers import FirstLayers
from pymonitor.diagnosis.losses import FIRST_ROWS, NOISE_ROWS
from pymonitor.diagnosis.rate_change import FirstUpdates, RateChange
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
    hindsight_steps=100,
    onset_may_move=True,
)


# The peak is named if it was this many times as far up as the loss now is.
_NOTABLE_PEAK = 10
_EXPLANATIONS: dict[Shape | None, str] = {
    "no_measure": "This looks like a policy's or a GAN's loss, which can rise while all is well. "
    "Judge the run by its reward or its samples.",
    "slight": "If the data or the schedule changed here, that would explain it.",
    "unsure": "The curve cannot tell a fault from a change of task, so check a held-out metric.",
    "blew_up": "The worst is over, but it may have damaged the weights. Check a held-out metric, "
    "and the batches around this step.",
    "larger_targets": "A blind guess's loss rose with it, and the model still does far better than "
    "that. So the targets have become larger or harder. If that was not meant, check the data.",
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
    first_updates: FirstUpdates | None
    layers: FirstLayers | None
    rewind_step: int | None

    is_about_the_loss = is_open_ended = True

    @property
    def halfway(self) -> float:
        """A loss below this has come back, and a rise from below it is this same one."""
        return (self.level + self.highest_final) / 2

    def describe(self, context: Context) -> Words:
        has_peaked = self.peak - self.level > _NOTABLE_PEAK * abs(self.final - self.level)
        peak = f" to as much as {self.peak:.4g}," if has_peaked else ""
        return words(
            f"The loss rose from {self.level:.4g}{peak} and has not come back: it is now "
            f"{self.final:.4g}.",
            self._warning(),
            self.rate_change.describe() if self.rate_change else None,
            self.first_updates.describe() if self.first_updates else self._advice(),
            self.layers.describe() if self.layers else None,
            self._about_rewinding(context),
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
        if not self.rate_change or self.shape == "no_measure":
            return _EXPLANATIONS.get(self.shape, "")
        is_meant = self.severity == "info" or self.rate_change.is_restart
        return "" if is_meant else "Lower the learning rate."

    def _advice(self) -> str:
        if self.severity != "error":
            return self._explanation()
        first_sign = self.step if self.warning_step is None else self.warning_step
        if self.rate_change:
            step = min(first_sign, self.rate_change.step)
            return f"Go back to a checkpoint before step {step} and lower the learning rate."
        if self.is_early:
            return "So early, suspect unnormalised inputs, or a learning rate that is too high."
        go_back = f"Go back to a checkpoint before step {first_sign}."
        if not self.is_sudden:
            return (
                f"{go_back} Too high a learning rate is the usual cause of trouble that builds up."
            )
        if self.layers and self.layers.source == "weights":
            return go_back
        return f"{go_back} The rise was sudden, and the curve does not show its cause."

    def _about_rewinding(self, context: Context) -> str | Words:
        if (step := self.rewind_step) is None or self.severity == "info" or not context.can_guard:
            return ""
        setting = context.how_to_set("on_divergence", "rewind")
        sentence = f"{setting} would have tried earlier weights after step {step}."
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
        first_updates=rise.first_updates,
        layers=first_layers.find(
            run.without_fault_skips, warning_step or rise.step, rise.step, None
        ),
        rewind_step=rise.rewind_step,
    )


def summarize(finding: Finding) -> Summary:
    headline, advice = CHECK.summary(finding)
    evidence = finding.evidence
    if "column" in evidence:
        return Summary(headline.replace("the loss", repr(evidence["column"])), advice)
    if finding.severity == "error":
        headline = f"it diverged at step {finding.step} and has not recovered"
        advice = "Try a lower learning rate or check the data"
    return Summary(headline, first_layers.advice_from(evidence) or advice)

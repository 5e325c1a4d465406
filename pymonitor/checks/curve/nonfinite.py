"""There was a NaN or an infinity, in an input, the loss or a gradient."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pymonitor.diagnosis.curve import Curve, Flags
from pymonitor.diagnosis.evidence import Context, Evidence, Words, listed_steps, words
from pymonitor.diagnosis.finding import counted
from pymonitor.diagnosis.registry import Check, Summary
from pymonitor.diagnosis.standstill import Standstill
from pymonitor.diagnosis.view import RunView
from pymonitor.formats.facts import TRACED
from pymonitor.records import Finding, Severity, describe_ranks

CHECK = Check(
    code="nonfinite",
    reads=("curve",),
    headline="the loss was not finite at step {step}",
    advice="Find where it is made, with `pymonitor run --trace`",
    role="failure",
    precedence=240,
    once_per=("origin",),
)


# The details of the first such step that become evidence.
_SHOWN = (
    *("input", "tensor", "layer", "ranks"),
    *("batch_is_gone", "edited_input", "empty_input", "inputs_are_clean"),
)


@dataclass(frozen=True)
class Nonfinite(Evidence):
    origin: str
    count: int
    steps: tuple[int, ...]
    loss: float | None  # of the first such step, as are the details
    details: dict[str, Any]
    is_guarded: bool
    is_watched: bool

    def describe(self, context: Context) -> Words:
        details = self.details
        where = f", on {describe_ranks(details['ranks'])}" if details.get("ranks") else ""
        skipped = ", which the guard skipped" if self.is_guarded else ""
        return words(
            f"{self._what()}{where}. It happened on {counted(self.count, 'step')}{skipped}.",
            *self._advice(),
            *self._about_the_batch(),
            origin=self.origin,
            count=self.count,
            steps=self.steps,
            **{key: details[key] for key in _SHOWN if details.get(key)},
        )

    def _what(self) -> str:
        if self.origin == "input":
            return f"The input {self.details['input']} was not finite"
        if self.origin == "loss":
            return f"The loss was {self.loss}"
        tensor = f"of {self.details['tensor']}" if "tensor" in self.details else "norm"
        what = f"The gradient {tensor} was not finite"
        if others := self.details.get("tensors", 1) - 1:
            nor = "nor was that" if others == 1 else "nor were those"
            what += f", {nor} of {counted(others, 'more tensor')}"
        return what if self.loss is None else f"{what}, though the loss was finite"

    def _advice(self) -> Iterator[str | Words]:
        if trace := self.details.get("trace"):
            yield Words(trace["message"], {key: trace.get(key) for key in TRACED})
        if self.origin == "input":
            yield "Fix the data or the loader."
        elif self.severity == "info":
            yield "The run went on: under float16 that is a routine overflow."
        elif not trace:
            yield self._suspects()
            # A trainer calls track() itself, so only the command works for every program.
            how = "run the program with `pymonitor run --trace`"
            how += (
                ", or in a loop of your own pass trace=True to track()" if self.is_guarded else ""
            )
            yield f"To get the line, {'run again with --trace' if self.is_watched else how}."

    def _suspects(self) -> str:
        if self.origin == "gradient":
            return (
                "Look for a root, a logarithm or a norm taken at zero, or an overflow in float16."
            )
        inputs = "" if self.details.get("inputs_are_clean") else ", and check the inputs"
        causes = "a division by zero, the log or root of a bad value, or a masked batch"
        return f"Look for {causes}{inputs}."

    def _about_the_batch(self) -> Iterator[str]:
        details = self.details
        if details.get("inputs_are_clean") and "trace" not in details:
            yield "That step's batch held no extreme value, so this one was made after loading."
        if "empty_input" in details:
            yield f"A sample of that step {details['empty_input']}."
        if "edited_input" in details:
            yield (
                f"After the loop had changed it in place, {details['edited_input']} was not finite "
                "or was extreme, through either that change or the data."
            )
            if not self.is_watched:
                yield "findings(reread=True) names a sample if it was the data."
        if details.get("batch_is_gone"):
            yield "The batch was no longer held, so its inputs were not checked."
        if details.get("can_refetch"):
            yield "findings(reread=True) fetches it again by its indices."


def detect(run: RunView, earlier: list[Nonfinite]) -> list[Nonfinite]:
    """One for each origin, at its first step."""
    curve = run.without_fault_skips
    found = {each.origin: each for each in earlier}
    in_input, in_loss = curve.has_detail("input"), curve.is_nonfinite("loss")
    is_bad = _is_bad(curve) & run.is_new(curve["step"])
    origins = {"input": in_input, "loss": in_loss & ~in_input, "gradient": ~in_loss & ~in_input}
    for origin, flags in origins.items():
        if (rows := np.flatnonzero(is_bad & flags)).size:
            known = found.get(origin) or _first(curve, rows[0], origin)
            steps = listed_steps(known.steps, curve, rows)
            found[origin] = replace(known, count=known.count + len(rows), steps=steps)
    return [replace(each, severity=_severity(each, run.standstill)) for each in found.values()]


def _is_bad(curve: Curve) -> Flags:
    bad_norm = curve.is_nonfinite("grad_norm")
    is_bad = curve.is_nonfinite("loss") | (bad_norm & ~curve.is_routine_skip())
    if curve.is_watched:
        # Once such a gradient has been applied, the weights spoil every batch that follows.
        spoils = bad_norm & (curve["scaler_skipped"] == 0)
        # A step that was spoiled names no tensor, which shows what came before the first row.
        was_spoiled = curve.step_at(0) > 0 and "tensor" not in curve.details_at(0)
        is_bad &= ~(spoils & np.append(was_spoiled, spoils[:-1]))
    return is_bad


def _first(curve: Curve, row: int, origin: str) -> Nonfinite:
    loss = float(curve["loss"][row]) if curve.has("loss")[row] else None
    step, details = curve.step_at(row), curve.details_at(row)
    return Nonfinite(
        step, "warning", origin, 0, (), loss, details, curve.is_guarded, curve.is_watched
    )


def _severity(evidence: Nonfinite, standstill: Standstill | None) -> Severity:
    if standstill and standstill.sign == "nonfinite" and evidence.step >= standstill.step:
        return "error"
    # Another program's log does not say whether a loss scaler skipped the step.
    is_foreign = not (evidence.is_guarded or evidence.is_watched)
    return "info" if is_foreign and evidence.origin == "gradient" else "warning"


def log_level(finding: Finding, usual: int) -> int:
    """The guard has already warned of the step that it skipped, but could not name an input."""
    return usual if finding.evidence.get("origin") == "input" else logging.INFO


def summarize(finding: Finding) -> Summary:
    evidence, origin = finding.evidence, str(finding.evidence.get("origin"))
    subject, advice = {
        "input": ("an input", "Fix the data or the loader"),
        "gradient": ("a gradient", CHECK.advice),
        "validation": ("a held-out loss", "Check the evaluation"),
        "message": ("a value", CHECK.advice),
    }.get(origin, ("the loss", CHECK.advice))
    if "column" in evidence:
        subject = repr(evidence["column"])
    if "file" in evidence and origin != "input":
        advice = f"Fix line {evidence.get('line')} of {evidence['file']}"
    return Summary(f"{subject} was not finite at step {finding.step}", advice)

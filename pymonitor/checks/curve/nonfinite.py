"""There was a NaN or an infinity, in an input, the loss or a gradient."""

import itertools
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pymonitor.diagnosis import lead_up
from pymonitor.diagnosis.curve import Curve, Flags
from pymonitor.diagnosis.evidence import Context, Evidence, Words, listed_steps, of_type, words
from pymonitor.diagnosis.finding import counted, joined
from pymonitor.diagnosis.lead_up import LeadUp
from pymonitor.diagnosis.registry import Check, Summary
from pymonitor.diagnosis.standstill import Standstill
from pymonitor.diagnosis.view import RunView
from pymonitor.formats.facts import traced
from pymonitor.policy import WayIn, how_to_turn_on
from pymonitor.records import Finding, Severity, describe_ranks

CHECK = Check(
    code="nonfinite",
    reads=("curve", "loop"),
    headline="the loss was not finite at step {step}",
    advice="Find where it is made, with `pymonitor run --trace` or watch(trace=True)",
    role="failure",
    precedence=240,
    once_per=("origin",),
)


# The details of the first such step that become evidence.
_SHOWN = (
    *("input", "tensor", "layer", "ranks"),
    *("batch_is_gone", "edited_input", "empty_input", "inputs_are_clean"),
)
_BLOW_UP_THE_LOSS = ("stale_gradients", "unnormalized_input")


@dataclass(frozen=True)
class Nonfinite(Evidence):
    origin: str
    count: int
    steps: tuple[int, ...]
    loss: float | None  # of the first such step, as are the details
    details: dict[str, Any]
    is_guarded: bool
    is_watched: bool
    lead_up: LeadUp | None
    dtype: str | None  # "float16", if the model is known to compute in that

    def describe(self, context: Context) -> Words:
        if self.lead_up and _has_other_cause(context, self.lead_up.step, self.step):
            return replace(self, lead_up=None).describe(context)
        details = self.details
        where = f", on {describe_ranks(details['ranks'])}" if details.get("ranks") else ""
        skipped = ", which the guard skipped" if self.is_guarded else ""
        return words(
            f"{self._what()}{where}. It happened on {counted(self.count, 'step')}{skipped}.",
            *self._advice(context.way_in),
            *self._about_the_batch(context.way_in),
            origin=self.origin,
            count=self.count,
            steps=self.steps,
            skipped=self.is_guarded,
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

    @property
    def _cause(self) -> str | None:
        """The first weights, the rate, or an input that is all zero, if there is good evidence."""
        sign, trace = self.lead_up and self.lead_up.sign, self.details.get("trace")
        if self.origin == "input" or self.severity == "info":
            return None
        if "bad_weight" in self.details:
            return "bad_weights"
        if sign == "explosion":
            return "rate_too_high"
        if "zero_input" in self.details:
            return "zero_input"
        has_other_cause = "empty_input" in self.details or (trace and "dtype" not in trace)
        return "rate_too_high" if sign and sign != "rise" and not has_other_cause else None

    def _advice(self, way_in: WayIn) -> Iterator[str | Words]:
        if self._cause == "bad_weights":
            yield words(
                f"The parameter {self.details['bad_weight']} was not finite before the first step. "
                "An earlier run may have left it so, or a checkpoint, or it was never initialized. "
                "Make the model again, or load sound weights.",
                cause="bad_weights",
                parameter=self.details["bad_weight"],
            )
            return
        if trace := self.details.get("trace"):
            yield Words(trace["message"], traced(trace))
        if self.origin == "input":
            yield "Fix the data or the loader."
        elif self.severity == "info":
            yield "The run went on: under float16 that is a routine overflow."
        elif self.lead_up and self._cause == "rate_too_high":
            yield self._about_the_rate(self.lead_up)
        else:
            if self._cause == "zero_input":
                yield self._about_zeros()
            elif not (trace or "empty_input" in self.details):
                yield from self._suspects()
            if not trace:
                yield self._how_to_trace(way_in)

    def _about_the_rate(self, lead_up: LeadUp) -> Words:
        sign, step, before, after, rate_before, rate = lead_up
        figures: dict[str, Any] = {"cause": "rate_too_high", "warning_step": step}
        what = f"The loss had risen from {before:.4g} at step {step} to {after:.4g}"
        if sign == "huge_update":
            what = f"The update of step {step} was {after:.2g} times as large as the weights"
        elif sign == "rise_with_rate":
            what += f", after the learning rate went up from {rate_before:.3g} to {rate:.3g}"
        overflow, advice = "an overflow", "Lower the learning rate"
        if math.isfinite(rate):
            figures["lr"], advice = rate, f"{advice} from {rate:.3g}"
        if sign == "explosion":
            advice += ", or clip the gradients"
        if self.dtype == "float16" and "trace" not in self.details:
            overflow += " of float16, whose largest value is 65,504"
            figures["dtype"] = self.dtype
        sentences = f"{what}, so this is {overflow}, and the rate is the likely cause. {advice}."
        return words(sentences, **figures)

    def _about_zeros(self) -> Words:
        name, indices = self.details["zero_input"], self.details.get("zero_indices")
        where = "in the whole batch" if self.details.get("is_wholly_zero") else "for a sample"
        if indices:
            where = f"for the data set's {'indices' if indices[1:] else 'index'} "
            where += joined(indices, len(indices))
        return words(
            f"On that step {name} was all zero {where}, as it had not been on the first steps. "
            "Look for a division by it, or by its sum, norm or deviation, or for a logarithm or a "
            "root of one of those, and add a small epsilon.",
            cause="zero_input",
            zero_input=name,
            **({"indices": indices} if indices else {}),
        )

    def _suspects(self) -> Iterator[str | Words]:
        if rise := self.lead_up:
            yield (
                f"The loss had been rising, from {rise.before:.4g} at step {rise.step} to "
                f"{rise.after:.4g}, so this may be an overflow that a lower learning rate avoids."
            )
        if self.dtype == "float16":
            yield words(
                "The model computes in float16, which overflows above 65,504 and rounds an "
                "epsilon of 1e-8 to zero, so try bfloat16.",
                dtype=self.dtype,
            )
        look = "Otherwise look" if rise or self.dtype == "float16" else "Look"
        if self.origin == "gradient":
            overflow = "" if self.dtype else ", or an overflow in float16"
            yield f"{look} for a root, a logarithm or a norm taken at zero{overflow}."
            return
        are_clean = self.details.get("inputs_are_clean")
        causes = "a division by zero, the log or root of a bad value, or a masked batch"
        yield f"{look} for {causes}{'' if are_clean else ', and check the inputs'}."

    def _how_to_trace(self, way_in: WayIn) -> str:
        if way_in != "wrapper":
            return f"To get the line, run again with {how_to_turn_on('trace', way_in)}."
        # A trainer calls track() itself, so only the command works for every program.
        how = "run the program with `pymonitor run --trace`"
        how += ", or in a loop of your own pass trace=True to track()" if self.is_guarded else ""
        return f"To get the line, {how}."

    def _about_the_batch(self, way_in: WayIn) -> Iterator[str]:
        details = self.details
        if self._cause:
            return
        if details.get("inputs_are_clean") and "trace" not in details:
            yield "That step's batch held no extreme value, so this one was made after loading."
        if "empty_input" in details:
            yield f"A sample of that step {details['empty_input']}."
        if "edited_input" in details:
            yield (
                f"After the loop had changed it in place, {details['edited_input']} was not finite "
                "or was extreme, through either that change or the data."
            )
            if way_in == "wrapper":
                yield "findings(reread=True) names a sample if it was the data."
        if details.get("batch_is_gone"):
            yield "The batch was no longer held, so its inputs were not checked."
        if details.get("can_refetch"):
            yield "findings(reread=True) fetches it again by its indices."


def _has_other_cause(context: Context, first: int, last: int) -> bool:
    """Of a rise of the loss between those steps."""
    if any(first <= step <= last for step in context.steps_with_bad_samples):
        return True
    return any(f.code in _BLOW_UP_THE_LOSS and f.severity != "info" for f in context.observed)


@dataclass(frozen=True)
class NonfiniteHeldOut(Evidence):
    name: str

    def describe(self, context: Context) -> Words:
        return words(
            f"The held-out {self.name!r} was not finite, though the training loss was. Look at the "
            "evaluation: its data, its precision, or the running statistics that it uses. Until "
            "then, do not choose a checkpoint by it.",
            origin="validation",
            column=self.name,
        )


@dataclass(frozen=True)
class NonfiniteReward(Evidence):
    reward: float

    def describe(self, context: Context) -> Words:
        return words(
            f"The reward that was logged after this step was {self.reward}, though the loss was "
            "finite. A trainer may leave such samples out, with the rest of their group, and then "
            "learns nothing from them. Make the reward function return a finite number.",
            origin="reward",
        )


def detect(run: RunView, earlier: list[Evidence]) -> list[Evidence]:
    held_out = of_type(NonfiniteHeldOut, earlier) or list(itertools.islice(_in_held_out(run), 1))
    rewards = of_type(NonfiniteReward, earlier) or _in_rewards(run)
    return [*_in_training(run, of_type(Nonfinite, earlier)), *held_out, *rewards]


def _in_rewards(run: RunView) -> list[NonfiniteReward]:
    """Beside a live gradient, a NaN may only be the mean of no finished episodes."""
    curve = run.recent
    rewards, before = curve["reward"][1:], curve.take(slice(-1))
    is_lost = curve.is_nonfinite("reward")[1:] & (np.isinf(rewards) | (before["grad_norm"] == 0))
    rows = np.flatnonzero(is_lost & np.isfinite(before["loss"]) & run.is_new(curve["step"][1:]))
    return [NonfiniteReward(curve.step_at(row), "warning", float(rewards[row])) for row in rows[:1]]


def _in_held_out(run: RunView) -> Iterator[NonfiniteHeldOut]:
    """The reader of another program's log has its own, since a NaN there may only be filler."""
    curve = run.recent
    if curve.is_guarded or curve.is_watched:
        for row in np.flatnonzero(curve.has_detail("evaluations") & np.isfinite(curve["loss"])):
            is_sound = np.isfinite(curve["grad_norm"][row]) and run.is_new(curve.step_at(row))
            for name, step, loss in curve.details_at(row)["evaluations"] if is_sound else ():
                if not np.isfinite(loss):
                    yield NonfiniteHeldOut(step, "warning", name)


def _in_training(run: RunView, earlier: list[Nonfinite]) -> list[Nonfinite]:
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
    if row == 0:  # later, a bad weight is an effect
        _, names, norms = curve.take(slice(1)).by_layer("weight_norms")
        if bad := [
            name for name, norm in zip(names, norms, strict=True) if not np.isfinite(norm[0])
        ]:
            details = details | {"bad_weight": bad[0]}
    before = lead_up.find(curve, row)
    # If the next step went well, the weights were sound, and a slow rise says nothing of this one.
    has_gone_on = row + 1 < len(curve) and np.isfinite(curve["loss"][row + 1])
    if before and before.sign != "explosion" and has_gone_on:
        before = None
    kind = curve.is_guarded, curve.is_watched
    return Nonfinite(step, "warning", origin, 0, (), loss, details, *kind, before, _dtype(curve))


def _dtype(curve: Curve) -> str | None:
    """The loop notes it where it can. A loss scaler, whose skips these are, is for float16 too."""
    is_half = curve.has_detail("dtype") | curve.where("reason", "overflow")
    return "float16" if is_half.any() else None


def _severity(evidence: Nonfinite, standstill: Standstill | None) -> Severity:
    if standstill and standstill.sign == "nonfinite" and evidence.step >= standstill.step:
        return "error"
    # Another program's log does not say whether a loss scaler skipped the step.
    is_foreign = not (evidence.is_guarded or evidence.is_watched)
    return "info" if is_foreign and evidence.origin == "gradient" else "warning"


def log_level(finding: Finding, usual: int) -> int:
    """The guard has already warned of the step that it skipped, but could not name an input."""
    is_told = finding.evidence.get("skipped") and finding.evidence.get("origin") != "input"
    return logging.INFO if is_told else usual


def summarize(finding: Finding) -> Summary:
    evidence, origin = finding.evidence, str(finding.evidence.get("origin"))
    subject, advice = {
        "input": ("an input", "Fix the data or the loader"),
        "gradient": ("a gradient", CHECK.advice),
        "validation": ("a held-out loss", "Check the evaluation"),
        "reward": ("the reward", "Check the reward function"),
        "message": ("a value", CHECK.advice),
    }.get(origin, ("the loss", CHECK.advice))
    if "column" in evidence:
        subject = repr(evidence["column"])
    headline = f"{subject} was not finite at step {finding.step}"
    is_half = evidence.get("dtype") == "float16"
    if evidence.get("cause") == "rate_too_high":
        headline = f"{subject} overflowed{' float16' if is_half else ''} at step {finding.step}"
        advice = "Lower the learning rate"
    elif evidence.get("cause") == "bad_weights":
        headline = "the weights were not finite from the start"
        advice = "Make the model again, or load sound weights"
    elif origin != "input" and evidence.get("file") and not evidence.get("in_library"):
        advice = f"Fix line {evidence.get('line')} of {evidence['file']}"
    elif evidence.get("cause") == "zero_input":
        advice = "Make the loss safe for an input that is all zero"
    elif origin != "input" and "op" in evidence:
        advice = f"Look at what {evidence.get('module') or 'the model'} is given"
        advice = "Use bfloat16 in place of float16" if is_half else advice
    return Summary(headline, advice)

"""A NaN or an infinity, and where it began."""

from collections.abc import Iterator

import numpy as np

from pymonitor.diagnosis.curve import Curve, Rows
from pymonitor.diagnosis.finding import counted, found
from pymonitor.diagnosis.registry import Check, Summary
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

_DETAILS = (
    "input",
    "tensor",
    "layer",
    "ranks",
    "batch_is_gone",
    "edited_input",
    "empty_input",
    "inputs_are_clean",
)
TRACED = ("op", "file", "line", "module", "phase")


def detect(curve: Curve, dead: list[Finding]) -> Iterator[Finding]:
    """One finding for each origin, at its first step."""
    fatal_from = dead[0].step if dead and dead[0].evidence["kind"] == "nonfinite" else np.inf
    in_loss = curve.is_nonfinite("loss")
    routine = curve.where("reason", "overflow") | curve.where("reason", "halted")
    is_bad = in_loss | (curve.is_nonfinite("grad_norm") & ~routine)
    if curve.is_watched:
        # Once such a gradient has been applied, the weights spoil every batch that follows.
        spoils = curve.is_nonfinite("grad_norm") & (curve["scaler_skipped"] == 0)
        # A step that was spoiled names no tensor, which shows what came before the first row.
        first = curve.step_at(0)
        was_spoiled = first > 0 and "tensor" not in curve.details.get(first, {})
        is_bad &= ~(spoils & np.append(was_spoiled, spoils[:-1]))
    in_input = np.isin(
        curve["step"], [s for s, detail in curve.details.items() if "input" in detail]
    )
    origins = {"input": in_input, "loss": in_loss & ~in_input, "gradient": ~in_loss & ~in_input}
    for origin, flags in origins.items():
        if (rows := np.flatnonzero(is_bad & flags)).size:
            yield _describe(curve, rows, origin, curve.step_at(rows[0]) >= fatal_from)


def _describe(curve: Curve, rows: Rows, origin: str, is_fatal: bool) -> Finding:
    step = curve.step_at(rows[0])
    detail = curve.details.get(step, {})
    evidence = {key: detail[key] for key in _DETAILS if key in detail}
    severity: Severity = "error" if is_fatal else "warning"
    if origin == "input":
        what = f"The input {detail['input']} was not finite"
        advice = "Fix the data or the loader."
    elif origin == "loss":
        what = f"The loss was {curve['loss'][rows[0]]}"
        advice = "Look for a division by zero, the log or root of a bad value, or a masked batch"
        advice += "." if detail.get("inputs_are_clean") else ", and check the inputs."
    else:
        tensor = f"of {detail['tensor']}" if "tensor" in detail else "norm"
        others = detail.get("tensors", 1) - 1
        what = f"The gradient {tensor} was not finite"
        nor = "nor was that" if others == 1 else "nor were those"
        what += f", {nor} of {counted(others, 'more tensor')}" if others else ""
        what += ", though the loss was finite" if curve.has("loss")[rows[0]] else ""
        advice = "Look for a root, a logarithm or a norm taken at zero, or an overflow in float16."
        if not (curve.is_guarded or curve.is_watched or is_fatal):
            severity, advice = "info", "The run went on: under float16 that is a routine overflow."
    if trace := detail.get("trace"):
        evidence |= {key: trace.evidence[key] for key in TRACED}
        advice = f"{trace.message} {advice}" if origin == "input" else trace.message
    elif origin != "input" and severity != "info":
        # A trainer calls track() itself, so only the command works for every program.
        how = "run the program with `pymonitor run --trace`"
        how += ", or in a loop of your own pass trace=True to track()" * curve.is_guarded
        advice += f" To get the line, {'run again with --trace' if curve.is_watched else how}."
    where = f", on {describe_ranks(detail['ranks'])}" if detail.get("ranks") else ""
    message = f"{what}{where}. It happened on {counted(len(rows), 'step')}"
    message += f", which the guard skipped. {advice}" if curve.is_guarded else f". {advice}"
    if detail.get("inputs_are_clean") and not trace:
        message += " That step's batch held no extreme value, so this one was made after loading."
    if "empty_input" in detail:
        message += f" A sample of that step {detail['empty_input']}."
    if "edited_input" in detail:
        message += (
            f" After the loop had changed it in place, {detail['edited_input']} was not finite or "
            "was extreme, through either that change or the data."
        )
        if not curve.is_watched:
            message += " findings(reread=True) names a sample if it was the data."
    if detail.get("batch_is_gone"):
        message += " The batch was no longer held, so its inputs were not checked."
    if detail.get("can_refetch"):
        message += " findings(reread=True) fetches it again by its indices."
    return found(
        "nonfinite",
        severity,
        step,
        message,
        origin=origin,
        count=len(rows),
        steps=curve["step"][rows[:100]].astype(int),
        **evidence,
    )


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

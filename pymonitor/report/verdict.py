"""What a run's findings come to: one sentence, and what to do next."""

import re
from typing import NamedTuple

from pymonitor.diagnosis.finding import counted
from pymonitor.diagnosis.offline import Report
from pymonitor.diagnosis.stopped import is_stop
from pymonitor.formats.steps import is_step
from pymonitor.records import SEVERITIES, Finding
from pymonitor.report import progress


class Verdict(NamedTuple):
    grade: str  # "error", "warning", "sound", or "unsure" if the log cannot show it to be sound
    sentence: str
    advice: str


# Among findings of one severity the earlier code leads, so a cause comes before its effects.
_CAUSES = {
    "wrong_loss_input": ("the loss function gets the wrong kind of input", "Fix the loss's input"),
    "loss_broadcast": ("the loss broadcasts two shapes that should match", "Make the shapes match"),
    "stale_gradients": ("gradients are not cleared between steps", "Call zero_grad() each step"),
    "replica_drift": ("the ranks do not hold the same weights", "Find what makes them differ"),
    "not_in_optimizer": ("some parameters are in no optimizer", "Add them, or freeze them"),
    "no_gradient": ("some parameters get no gradient", "Check that the loss depends on them"),
    "eval_mode": ("the model trains in eval() mode", "Call train() after each evaluation"),
    "lr_schedule": ("the learning rate is zero or next to it", "Check the schedule"),
    "lost_updates": ("updates are too small to change the weights", "Keep the weights in float32"),
    "repeated_data": ("the loader repeats itself", "Check how the data is split and shuffled"),
    "unnormalized_input": ("the inputs do not look normalised", "Scale the inputs"),
    "flaky_loader": ("the loader corrupts sound samples", "Check the loader's workers"),
    "bad_samples": ("some samples look corrupt", "Fix or drop the samples that are wrong"),
}
_EFFECTS = {
    "uncertain_reading": ("the log may have been misread", "Check which columns were read"),
    "dead_run": ("learning stopped at step {step}", "Find out what happened at that step"),
    "divergence": ("the loss rose at step {step} and has not come back", "Check a held-out metric"),
    "rewind": ("the loss rose and a rewind was considered at step {step}", "Find out why it rose"),
    "nonfinite": (
        "{subject} was not finite at step {step}",
        "Find where it is made, with `pymonitor run --trace`",
    ),
    "epoch_boundary": ("the loss jumps between epochs", "Look at how an epoch ends and begins"),
    "loss_spike": ("the loss spiked at step {step}", "Look at the batch and the learning rate"),
    "throttled": ("the guard has held training back since step {step}", "Check the policy"),
    "loss_tracks_length": ("its spikes follow the size of the batch", "Divide it by that size"),
    "already_clipped": ("gradients are clipped before they are measured", "Use Policy(max_norm=)"),
    "hook_leak": ("hooks are piling up", "Register each hook once"),
    "memory_growth": ("memory keeps growing", "Look for tensors that are kept from step to step"),
    "anomaly_mode": ("anomaly detection is slowing every step", "Turn it off"),
    "data_stall": ("much of the time goes into waiting for data", "Speed up the loader"),
    "slowdown": ("steps have been getting slower since step {step}", "Look for what is growing"),
}
_WORDS = _CAUSES | _EFFECTS
_PLACES = {code: place for place, code in enumerate(_WORDS)}
_FATAL = ("dead_run", "divergence", "nonfinite")
_SUBJECTS = {"input": "an input", "gradient": "a gradient", "validation": "a held-out loss"}
_ENOUGH_POINTS = 5


def judge(report: Report) -> Verdict:
    faults = sorted((f for f in report.findings if f.severity != "info"), key=_precedence)
    if not faults:
        return _without_faults(report)
    fatal = [f for f in faults if f.severity == "error" and f.code in _FATAL]
    if fatal:
        return _lost(report, fatal, [f for f in faults if f.code in _CAUSES])
    lead, others = faults[0], len(faults) - 1
    what, advice = _describe(lead)
    opening = f"{_subject(lead)} needs {'a fix' if lead.severity == 'error' else 'attention'}:"
    ends = progress.ends_of_loss(report.fits[0]) if len(report.fits) == 1 else None
    if ends and ends.has_fallen and not any(_doubts_the_fall(finding) for finding in faults):
        opening = f"The loss fell from {ends.first:.4g} to {ends.last:.4g}, but"
        what = re.sub(r"^the loss (?=spiked|was|jumps)", "it ", what)
    more = f", and there {'is' if others == 1 else 'are'} {others:,} more to read" * bool(others)
    advice = f"{advice}. The {lead.code} finding has the details{more}."
    return Verdict(lead.severity, f"{opening} {what}.", advice)


def _doubts_the_fall(finding: Finding) -> bool:
    return finding.severity == "error" or finding.code in ("divergence", "uncertain_reading")


def _precedence(finding: Finding) -> tuple[int, bool, int]:
    place = _PLACES.get(finding.code, len(_PLACES))
    return -SEVERITIES.index(finding.severity), "restarted_from" in finding.evidence, place


def _subject(finding: Finding) -> str:
    fit = str(finding.evidence.get("fit", "the run"))
    return fit[:1].upper() + fit[1:]


def _describe(finding: Finding) -> tuple[str, str]:
    evidence, step = finding.evidence, finding.step
    what, advice = _WORDS.get(finding.code, ("there is a finding at step {step}", "Read it"))
    origin = str(evidence.get("origin"))
    subject = _SUBJECTS.get(origin, "a value" if origin == "message" else "the loss")
    if "column" in evidence:
        subject = repr(evidence["column"])
    what = what.format(step=step, subject=subject)
    if "restarted_from" in evidence:
        what = f"an attempt went wrong at step {step} and was restarted"
        advice = "Check that its cause is gone"
    elif finding.code == "rewind" and evidence.get("kept"):
        steps = f"from step {evidence.get('from_step')} to step {evidence.get('to_step')}"
        what = f"it diverged and was rewound {steps}"
        if finding.severity == "error":
            advice = "Reset the program's own copy of the weights, which is still broken"
        elif "parameter" in evidence:
            advice = f"Find out what broke {evidence.get('parameter')}"
        else:
            advice = "Find out why it diverged"
    elif finding.code == "dead_run" and evidence.get("kind") == "crashed":
        what, advice = f"the log ends in a crash at step {step}", "Fix that error"
    elif is_stop(finding):
        what, advice = f"pymonitor ended it for a fault at step {step}", "Read the dead_run finding"
        if "parameter" in evidence:
            advice = f"Find out what broke {evidence['parameter']}"
    elif finding.code == "dead_run" and evidence.get("kind") == "scores":
        what, advice = f"its scores are 0 from step {step} on", "Check the evaluation"
    elif finding.code == "dead_run" and (layer := evidence.get("last_dead_layer")):
        advice = f"Find out why the gradient does not reach layer {layer}"
    elif finding.code == "lost_updates" and evidence.get("dtype") in ("float32", "float64"):
        advice = "Raise the learning rate"
    elif finding.code == "divergence" and "column" in evidence:
        what = what.replace("the loss", subject)
    elif finding.code == "nonfinite" and "file" in evidence and origin != "input":
        advice = f"Fix line {evidence.get('line')} of {evidence['file']}"
    elif finding.code == "nonfinite" and origin == "input":
        advice = "Fix the data or the loader"
    elif finding.code == "nonfinite" and origin == "validation":
        advice = "Check the evaluation"
    elif "lr_step" in evidence:
        advice = "Check the learning rate, which had been going up"
    elif layers := evidence.get("layers"):
        advice = f"Look at {layers[0]}, which moved first"
    return what, advice


def _lost(report: Report, fatal: list[Finding], causes: list[Finding]) -> Verdict:
    """The earliest error is where to go back to."""
    first = min(fatal, key=lambda finding: (finding.step, _FATAL.index(finding.code)))
    fit, evidence = first.evidence.get("fit"), first.evidence
    related = [finding for finding in report.findings if finding.evidence.get("fit") == fit]
    what, advice = _describe(first)
    if first.code == "divergence":
        what = f"it diverged at step {first.step} and has not recovered"
        advice = advice if "lr_step" in evidence else "Try a lower learning rate or check the data"
    elif evidence.get("kind") == "nonfinite":
        nans = [f for f in related if f.code == "nonfinite" and "restarted_from" not in f.evidence]
        nearest = min(nans, key=lambda finding: abs(finding.step - first.step), default=None)
        if nearest and nearest.step == first.step:
            cause, advice = _describe(nearest)
            what = f"{cause}, and nothing has been learned since"
    if causes:
        advice = f"Start with the {causes[0].code} finding, which may be the cause"
    signs = (first.step, evidence.get("warning_step"), evidence.get("lr_step"))
    back = min((step for step in signs if step is not None and is_step(step)), default=0)
    if evidence.get("kind") == "crashed":
        then = "resume from the last checkpoint"
    elif (report.curve["step"] < back).sum() < _ENOUGH_POINTS:
        then = "start the run again"
    else:
        then = f"resume from a checkpoint before step {back}"
    return Verdict("error", f"{_subject(first)} has failed: {what}.", f"{advice}. Then {then}.")


def _without_faults(report: Report) -> Verdict:
    fit, opening = report.fits[0], "No fault was found"
    if any(finding.severity != "info" for finding in report.muted):
        opening += " but those that the run muted"
    if not len(report.curve):
        return Verdict(
            "unsure", "The run has no steps yet.", "Report again once it has taken some."
        )
    if (ends := progress.ends_of_loss(fit)) is None:
        advice = "Give the wrapper the loss, as in step(loss=loss), so that a rise can be seen."
        if report.curve.is_watched:
            advice = "Check the loss yourself, since only the gradients were seen."
        return Verdict("unsure", f"{opening}, though the run logged no loss.", advice)
    if max(len(each.curve) for each in report.fits) < _ENOUGH_POINTS:
        sentence = f"{opening}, but {counted(report.points, 'point')} cannot show much."
        return Verdict("unsure", sentence, "Train for longer, or log the loss more often.")
    if any("lost_findings" in finding.evidence for finding in report.findings):
        sentence = f"{opening} in the steps, but not all that the run itself found could be read."
        return Verdict("unsure", sentence, "Look for its warnings in the run's own output.")
    if report.log.unread.rows:
        sentence = f"{opening}, but a part of the log could not be read."
        return Verdict("unsure", sentence, "Look at it. The uncertain_reading finding says where.")
    fine = "Nothing needs to be done." + " The notes below may be of use." * bool(report.findings)
    if len(report.fits) > 1:
        return Verdict("sound", f"{opening} in any of the {len(report.fits)} fits.", fine)
    span = f"from {ends.first:.4g} to {ends.last:.4g}"
    if (held_out := progress.held_out_loss(fit)) and held_out.has_risen:
        name, step = held_out.series.name, held_out.lowest_step
        sentence = f"{opening} in training, but {name!r} has risen since step {step}."
        advice = f"That may be overfitting. Compare the checkpoint of step {step} with the last."
        return Verdict("unsure", sentence, advice)
    if peak := progress.early_peak(fit, ends.first):
        course = f"from {ends.first:.4g} to {peak:.4g}, and ended at {ends.last:.4g}"
        advice = (
            "Unless it is a GAN's or a policy's, try a lower learning rate or a longer warm-up."
        )
        return Verdict("unsure", f"{opening}, but the loss first rose {course}.", advice)
    if not ends.has_fallen:
        sentence = f"{opening}, but the loss has made no clear fall: it went {span}."
        advice = "If it should have fallen, check the learning rate, the labels and the loss."
        return Verdict("unsure", sentence, advice)
    return Verdict("sound", f"{opening}, and the loss fell {span}.", fine)

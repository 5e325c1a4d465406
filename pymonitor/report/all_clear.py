"""The verdict on a run with no warning or error. An all-clear needs evidence of learning."""

from typing import Literal, NamedTuple

from pymonitor.diagnosis import guessing
from pymonitor.diagnosis.finding import counted
from pymonitor.diagnosis.losses import shows_progress
from pymonitor.logs.table import Fit
from pymonitor.report import progress
from pymonitor.report.diagnose import Report

Status = Literal["healthy", "unclear", "suspect", "failed"]  # from the best to the worst
ENOUGH_POINTS = 5


class RunVerdict(NamedTuple):
    status: Status
    sentence: str
    advice: str


class _Judgement(NamedTuple):
    clause: str  # completes "No fault was found, ..."
    doubt: str = ""  # what to do, unless it is healthy


def judge_without_faults(report: Report) -> RunVerdict:
    if not len(report.curve):
        advice = "Report again once it has taken some."
        return RunVerdict("unclear", "The run has no steps yet.", advice)
    if any(finding.severity != "info" for finding in report.muted):
        sentence = "No fault was found but those that the run muted."
        return RunVerdict("unclear", sentence, "Check that those are as you expect.")
    opening = "No fault was found"
    judgements = [_about_reading(report) or _judge_fit(report, fit) for fit in report.fits]
    worst = max(range(len(judgements)), key=lambda place: bool(judgements[place].doubt))
    clause, doubt = judgements[worst]
    if len(report.fits) > 1:
        opening += f" in any of the {len(report.fits)} fits"
        named = clause.replace("but ", f"but in {report.fits[worst].name} ", 1)
        clause = named if doubt else "and each of them learned"
    if doubt:
        return RunVerdict("unclear", f"{opening}, {clause}.", doubt)
    advice = "Nothing needs to be done."
    if report.ending.is_interrupted:
        advice = "Resume it, unless it was meant to stop there."
    if not any(progress.held_out_loss(fit) or progress.reward(fit) for fit in report.fits):
        clause += ", though no validation loss was seen"
        advice += " Overfitting would show only in a validation loss."
    advice += " The report's notes may be of use." if report.findings else ""
    return RunVerdict("healthy", f"{opening}, {clause}.", advice)


def _about_reading(report: Report) -> _Judgement | None:
    if any("lost_findings" in finding.evidence for finding in report.findings):
        return _Judgement(
            "but not all that the run itself recorded could be read",
            "Look for its warnings in the run's own output.",
        )
    if report.log.unread.rows:
        return _Judgement(
            "but a part of the log could not be read",
            "Look at it. The uncertain_reading finding says where.",
        )
    return None


def _judge_fit(report: Report, fit: Fit) -> _Judgement:
    ends, is_informative = progress.ends_of_loss(fit), shows_progress(fit.curve)
    if (reward := progress.reward(fit)) and (
        ends is None or not is_informative or reward.has_risen
    ):
        span = f"from {reward.first:.4g} to {reward.last:.4g}"
        if reward.has_risen:
            return _Judgement(f"and the reward rose {span}")
        advice = "If it should have risen by now, check the rewards and the learning rate."
        return _Judgement(f"but the reward has made no clear rise: it went {span}", advice)
    if ends is None:
        advice = "Give the wrapper the loss, as in step(loss=loss), so that a rise can be seen."
        if report.curve.is_watched:
            advice = "Check the loss yourself, since only the gradients were seen."
        return _Judgement("but the run logged no loss", advice)
    if len(fit.curve) < ENOUGH_POINTS:
        points = counted(int(fit.curve.has("loss").sum()), "point")
        return _Judgement(f"but {points} cannot show much", "Train for longer, or log more often.")
    if not is_informative:
        return _Judgement(
            "but the loss looks like a policy's or a GAN's, which says nothing of progress",
            "Judge the run by its reward or its samples.",
        )
    return _judge_loss(report, fit, ends)


def _judge_loss(report: Report, fit: Fit, ends: progress.Ends) -> _Judgement:
    span, held_out = f"from {ends.first:.4g} to {ends.last:.4g}", progress.held_out_loss(fit)
    if held_out and held_out.has_risen:
        name, step = held_out.series.name, held_out.lowest_step
        advice = f"Compare the checkpoint of step {step} with the last."
        return _Judgement(f"but the held-out {name!r} has risen since step {step}", advice)
    if peak := progress.early_peak(fit, ends.first):
        course = f"from {ends.first:.4g} to {peak:.4g}, and ended at {ends.last:.4g}"
        advice = (
            "Unless it is a GAN's or a policy's, try a lower learning rate or a longer warm-up."
        )
        return _Judgement(f"but the loss first rose {course}", advice)
    if resume := next((m for m in report.resumes if progress.jumps_at(fit, m.step)), None):
        advice = (
            "Unless the data was meant to change, look for what the checkpoint leaves out, such "
            "as a vocabulary or the scaling of the inputs."
        )
        return _Judgement(f"but the loss jumped at the resume at step {resume.step}", advice)
    guess = guessing.compare(fit.curve)
    notes = (f for f in report.findings if f.evidence.get("fit", "") == fit.name)
    if (guess and guess.is_blind) or any(note.code == "not_learning" for note in notes):
        advice = "If it should have learned by now, check the learning rate and the labels."
        return _Judgement(f"but the loss is still that of a blind guess: it went {span}", advice)
    if guess and not (guess.is_better or (held_out and held_out.has_fallen)):
        advice = "Unless the task is that hard, train for longer, or check the labels."
        gain = f"{max(guess.gain, 0):.0%} below a blind guess's"
        return _Judgement(f"but the loss went {span}, which is only {gain}", advice)
    if any(
        f.code == "divergence" and f.evidence.get("fit", "") == fit.name for f in report.findings
    ):
        advice = "Check a held-out metric. The divergence note says what is known."
        return _Judgement(f"but the loss rose on its way {span}, and has not come back", advice)
    if ends.has_fallen:
        return _Judgement(f"and the loss fell {span}")
    if held_out and held_out.has_fallen:
        values = held_out.series.values
        return _Judgement(f"and the held-out loss fell from {values[0]:.4g} to {values[-1]:.4g}")
    advice = "If it should have fallen, check the learning rate, the labels and the loss."
    if guess and guess.is_far_better:
        advice = (
            f"It is {guess.gain:.0%} below a blind guess's, as in a run that has converged or "
            "a gentle fine-tune. Judge it by a held-out metric."
        )
    return _Judgement(f"but the loss has made no clear fall: it went {span}", advice)

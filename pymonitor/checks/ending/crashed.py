"""The program ended by an exception, or its process was killed."""

from pymonitor.diagnosis.ending import EndedRun
from pymonitor.diagnosis.evidence import Words, words
from pymonitor.diagnosis.finding import found
from pymonitor.diagnosis.registry import Check, Summary
from pymonitor.records import Finding

CHECK = Check(
    code="crashed",
    reads=("ending",),
    headline="it crashed at step {step}",
    advice="Fix that error",
    role="failure",
    precedence=245,
)

_NO_GRAPH = "does not require grad and does not have a grad_fn"  # as backward() says it
_WHY_NO_GRAPH = (
    "So no trainable parameter led to the loss. They may all be frozen, as an adapter is that PEFT "
    "loads without is_trainable=True, or lie in a reentrant checkpoint after a frozen embedding, "
    "which use_reentrant=False mends. Otherwise look for no_grad() or detach()."
)
_LOST_CONTACT = words("That is how a rank fails when another has gone.", cause="lost_contact")


def find(run: EndedRun) -> Finding | None:
    ending, failure = run.ending, run.ending.failure
    is_cut_short = failure is not None or ending.state == "killed"
    if not is_cut_short or ending.is_interrupted or run.is_out_of_memory:
        return None
    is_ours = failure is not None and failure.exception == "TrainingDiverged"
    if is_ours and any(finding.severity == "error" for finding in run.findings):
        return None  # that finding says why we raised it
    if failure and failure.how == "exception":
        said = words(
            run.describe_exception(),
            _WHY_NO_GRAPH if _NO_GRAPH in failure.text else "",
            _LOST_CONTACT if ending.has_lost_contact else "",
            run.describe_silent_ranks(),
            None if ending.has_lost_contact else run.describe_batch(),
        )
    else:
        said = words(_describe_kill(run), run.describe_silent_ranks())
    return found(CHECK.code, "error", run.step, said.message, **said.figures)


def _describe_kill(run: EndedRun) -> Words:
    if not (failure := run.ending.failure):
        return words(
            "The process is gone, and recorded no ending. So it was killed outright, as by "
            "SIGKILL, a segmentation fault or the loss of its machine, or it left through "
            "os._exit(). The scheduler's log or dmesg may say which.",
            exception=None,
            file=None,
            line=None,
        )
    where = f", while it was at line {failure.line} of {failure.file}" if failure.file else ""
    return words(
        f"The process was ended by SIGTERM{where}. A scheduler sends that at a job's time limit, "
        "or when it takes the machine back.",
        exception=None,
        signal="SIGTERM",
        file=failure.file or None,
        line=failure.line or None,
    )


def summarize(finding: Finding) -> Summary:
    evidence, step = finding.evidence, finding.step
    if not (exception := evidence.get("exception")):
        # One that is killed outright may have taken steps that were not written yet.
        when = f"by {evidence['signal']} at" if "signal" in evidence else "at or soon after"
        return Summary(f"its process was killed {when} step {step}", "Find out what killed it")
    if evidence.get("cause") == "lost_contact":
        return Summary(
            f"a rank was lost at step {step}",
            "Find out what ended it, from its output, the scheduler's log or dmesg",
        )
    advice = CHECK.advice
    if evidence.get("file"):
        advice += f", which came from line {evidence.get('line')} of {evidence['file']}"
    return Summary(f"it crashed with {exception} at step {step}", advice)

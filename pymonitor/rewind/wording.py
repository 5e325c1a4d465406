"""Puts into words what `on_divergence` has seen and done."""

from typing import NamedTuple

from pymonitor.diagnosis.finding import found
from pymonitor.records import Finding, Severity

# In the order of Trouble in csrc/core/divergence.h.
TROUBLES = (
    *(None, "explosion", "rise", "creep", "dead_start", "dead_units", "bad_weights", "skips"),
    *("bad_shard", "detour", "wiped_weights", "large_updates"),
)


class Episode(NamedTuple):
    """As in csrc/core/remedy.h, with the name of the first weight that was broken or wiped."""

    trouble: int
    began: int
    from_step: int
    to_step: int
    usual_loss: float
    loss: float
    weight: str | None = None


class HeldRates(NamedTuple):
    factor: float
    spares_groups: bool

    def __str__(self) -> str:
        held = f"held to {self.factor:.2g} times what the schedule gives"
        if self.spares_groups:
            return f"The learning rate that had risen is {held}, and the others keep their share."
        return f"Its learning rates are {held}."


def went_back(episode: Episode, held: HeldRates, has_broken_copy: bool) -> Finding:
    message = (
        f"{_symptom(episode)} The run went back to the weights and the optimizer's state from "
        f"before step {episode.to_step}, and goes on with the next batches."
    )
    message += f" {held}" if held.factor < 1 else ""
    if has_broken_copy:
        message += (
            " The program's own copy of the weights, such as a moving average, took in the broken "
            "values and still holds them. Set it to the model's weights again before you use it."
        )
    return _finding(episode, "error" if has_broken_copy else "warning", message, True, held)


def stayed(episode: Episode, held: HeldRates) -> Finding:
    if TROUBLES[episode.trouble] == "skips":
        why = "It came with no warning, as happens when the fault is in the batches"
    else:
        why = (
            f"The gradients do not say that the weights from before step {episode.to_step} would "
            "do better, as happens when the data has changed"
        )
    message = f"{_symptom(episode)} {why}, so the run was not rewound."
    return _finding(episode, "info", message, False, held)


def lifted_limit(episode: Episode, held: HeldRates) -> Finding:
    message = (
        f"The weights from before step {episode.to_step} score {episode.loss:.4g} on the present "
        "batches, so the data has changed. The run goes on without the lower learning rate that "
        "came with its last rewind."
    )
    return _finding(episode, "info", message, False, held)


def _finding(
    episode: Episode, severity: Severity, message: str, kept: bool, held: HeldRates
) -> Finding:
    cause = TROUBLES[episode.trouble]
    names_weight = episode.weight and cause in ("bad_weights", "wiped_weights")
    return found(
        "rewind",
        severity,
        episode.from_step,
        message,
        from_step=episode.from_step,
        to_step=episode.to_step,
        kept=kept,
        cause=cause,
        lr_factor=held.factor,
        **({"parameter": episode.weight} if names_weight else {}),
    )


def resumed(held: HeldRates, may_rewind: bool) -> str:
    if may_rewind:
        return f"pymonitor resumes a run that was rewound. {held}"
    return (
        f"pymonitor resumes a run whose learning rate a rewind had held to {held.factor:.2g} times "
        'the schedule. That limit applies only under Policy(on_divergence="rewind"), so set that '
        "again or lower the rate yourself."
    )


def why_raised(episode: Episode) -> str:
    trouble = TROUBLES[episode.trouble]
    if trouble == "bad_weights" and episode.began == 0:  # no step made it, and no rewind helps
        return f"the run cannot begin. {_symptom(episode)} Check how it is initialised or loaded."
    if trouble == "dead_start" or episode.began == 0:
        advice = "Start again with a lower learning rate"
    elif trouble == "creep":  # which is noticed long after it began
        advice = "Go back to a checkpoint from before the loss began to rise"
    else:
        advice = f"Go back to a checkpoint before step {episode.began}"
    return (
        f"the run has diverged. {_symptom(episode)} {advice}, or let "
        'Policy(on_divergence="rewind") do that.'
    )


def why_hopeless(weight: str | None) -> str:
    return (
        f"the parameter {weight} is broken, and no rewind can help, since the saved weights hold "
        "NaN too. Check how the model is initialised or loaded."
    )


def why_given_up(episode: Episode, tries: int) -> str:
    return (
        f"the run has diverged again after {tries} rewinds in a row. {_symptom(episode)} The best "
        f"weights that were saved, from before step {episode.to_step}, are in place."
    )


def _symptom(episode: Episode) -> str:
    began, losses = episode.began, f"{episode.usual_loss:.4g} to {episode.loss:.4g}"
    return {
        "explosion": f"From step {began} the loss exploded, from {losses}.",
        "rise": f"From step {began} the loss rose from {losses}, and it was not recovering.",
        "creep": f"By step {began} the loss had crept up from {losses}.",
        "dead_start": "The loss blew up at the start, and the model has learned nothing since.",
        "dead_units": (
            f"{f'The loss blew up at step {began}' if began else 'The model has not learned'}, and "
            "most of the gradients are now exactly zero, as when units have died."
        ),
        "bad_weights": (
            f"By step {began} the parameter {episode.weight} held a value that was not finite or "
            "was vastly too large."
        ),
        "wiped_weights": (
            f"At step {began} the loss jumped from {losses}, and the parameter {episode.weight} "
            "had lost all that it held."
        ),
        "large_updates": (
            "The first updates more than doubled most of the weight matrices, and the model had "
            "learned nothing from them, as happens when the learning rate is too high."
        ),
        "skips": f"A streak of skips began at step {began}, though the weights were finite.",
        "bad_shard": (
            f"By step {began} the loss had been high for a while, perhaps from bad batches that "
            "had since ended."
        ),
        "detour": (
            f"The loss jumped at step {began} and has jumped again, to {episode.loss:.4g}, as when "
            "the model has learned a stretch of wrong data that is now over."
        ),
    }[TROUBLES[episode.trouble] or ""]

"""Puts into words what `on_divergence` has seen and done."""

import math
from typing import NamedTuple

from pymonitor.diagnosis.finding import found
from pymonitor.records import Finding

# In the order of Trouble in csrc/core/divergence.h.
TROUBLES = (
    *(None, "explosion", "rise", "creep", "dead_start", "dead_units", "bad_weights", "skips"),
    *("bad_shard", "detour"),
)


class Episode(NamedTuple):
    """As in csrc/core/rewind.h, with the name of the first weight that was broken."""

    trouble: int
    began: int
    from_step: int
    to_step: int
    usual_loss: float
    loss: float
    trial_loss: float
    weight: str | None = None


class HeldRates(NamedTuple):
    factor: float
    spares_groups: bool

    def __str__(self) -> str:
        held = f"held to {self.factor:.2g} times what the schedule gives"
        if self.spares_groups:
            return f"The learning rate that had risen is {held}, and the others keep their share."
        return f"Its learning rates are {held}."


def describe(episode: Episode, kept: bool, held: HeldRates, is_cut_short: bool = False) -> Finding:
    target = f"the weights and the optimizer's state from before step {episode.to_step}"
    has_score = math.isfinite(episode.trial_loss)
    scored = f", which scored {episode.trial_loss:.4g} on a new batch" if has_score else ""
    if kept:
        outcome = f"The run went back to {target}{scored}, and goes on with the next batches."
        outcome += f" {held}" if held.factor < 1 else ""
    else:
        if is_cut_short:
            why = "The trial was cut short, by close() or a change of the parameters"
        elif TROUBLES[episode.trouble] == "skips":
            why = "They did not prove better, as happens when the fault is in the batches"
        else:
            why = "They did not prove better, as happens when the data has changed"
        outcome = (
            f"As a trial, the run went back to {target}{scored}. {why}, so the rewind was undone."
        )
    return found(
        "rewind",
        "warning" if kept else "info",
        episode.from_step,
        f"{_symptom(episode)} {outcome}",
        from_step=episode.from_step,
        to_step=episode.to_step,
        kept=kept,
        cause=TROUBLES[episode.trouble],
        lr_factor=held.factor,
        **({"parameter": episode.weight} if episode.weight else {}),
    )


def resumed(held: HeldRates, may_rewind: bool) -> str:
    if may_rewind:
        return f"pymonitor resumes a run that was rewound. {held}"
    return (
        f"pymonitor resumes a run whose learning rate a rewind had held to {held.factor:.2g} times "
        'the schedule. That limit applies only under Policy(on_divergence="rewind"), so set that '
        "again or lower the rate yourself."
    )


def saved_on_trial(episode: Episode) -> str:
    return (
        f"pymonitor has the weights from before step {episode.to_step} on trial, so a checkpoint "
        f"saved now holds those, and not the ones that step {episode.from_step} left. The trial "
        "ends within a few steps, or at close()."
    )


def replaced_on_trial(episode: Episode) -> str:
    return (
        f"pymonitor had the weights from before step {episode.to_step} on trial when the program "
        "replaced the weights. The trial is dropped, and the program's weights stay."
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

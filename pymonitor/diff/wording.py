"""What a comparison found, in words. A page may show them, so they hold no value of a sample."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pymonitor.diff.reading import Step
from pymonitor.diff.search import Cause, Kind, OtherModel, Outcome, Parting

_SHOWN_PARAMETERS = 3
_NOUNS: dict[Kind, str] = {
    "weights": "the weights",
    "data": "the batch",
    "random_state": "the random state",
    "settings": "the optimizer's settings",
    "optimizer_state": "the optimizer's state",
    "gradients": "the gradients",
}
_GENERATORS = {"torch": "torch's", "cuda": "CUDA's", "python": "Python's", "numpy": "NumPy's"}
_AFTER_A_RESUME: dict[Kind, str] = {
    "weights": (
        "Check that the model's state_dict is saved and loaded whole, and that nothing "
        "initializes it afterwards."
    ),
    "data": (
        "Save the place in the data with the checkpoint: the epoch, the sampler's generator, and "
        "how many batches to skip."
    ),
    "random_state": (
        "Save the generators' states with the checkpoint, and restore them last, since starting a "
        "DataLoader draws from torch's. Such a run is as good as the other, but not the same."
    ),
    "settings": (
        "Save and load the scheduler's state_dict, and make the scheduler before the optimizer's "
        "state is loaded."
    ),
    "optimizer_state": "Save the optimizer's state_dict with the weights, and load it.",
    "gradients": (
        "Look for weights that were not loaded, and for state that the checkpoint leaves out: "
        "buffers, frozen weights, the loss scaler, the training mode, or a generator of your own."
    ),
}
_OTHERWISE: dict[Kind, str] = {
    "weights": (
        "Look at what the step before did to them: clipping, the optimizer's code, or an edit of "
        "the weights."
    ),
    "data": "Look at the sampler, its seed and the batch size.",
    "random_state": (
        "Seed each generator, and look for code that draws from it in only one run, such as "
        "dropout or a validation."
    ),
    "settings": "Look at the optimizer's arguments and at the scheduler.",
    "optimizer_state": (
        "Look at what the step before gave the optimizer, such as gradients that were clipped in "
        "another way."
    ),
    "gradients": "Look at the model's code, at any frozen weights, and at how the loss is reduced.",
}


class Span(NamedTuple):
    """Attributes:
    names: Of the two runs.
    first, last: Of the steps that both have, as `shift` numbers them.
    shift: What turns the number of a step of the first run into the one that is shown.
    """

    names: tuple[str, str]
    first: int
    last: int
    shift: int


def describe_real(parting: Parting, outcome: Outcome, span: Span, resumed: str | None) -> str:
    first, *others = parting.causes
    where = f", where {resumed} was resumed" if resumed else ""
    also = [_NOUNS[cause.kind] for cause in others if cause.kind != "gradients"]
    rest = f"; they differ in {_listed(also)} too" if also else ""
    return (
        f"The runs part at step {parting.a.number + span.shift}{where}, by more than rounding: "
        f"{_describe(first, parting, outcome, span.names)}{rest}."
    )


def advise_on_real(parting: Parting, outcome: Outcome, span: Span, resumed: str | None) -> str:
    cause, a, b = parting.causes[0], parting.a, parting.b
    detail: Any = cause.detail
    if isinstance(detail, OtherModel):
        return "Look at how the model is built, and at which parameters the optimizer is given."
    if cause.kind == "settings" and detail.name == "skipped":
        return "Look at the guard's policy in each run."
    if cause.kind == "gradients" and a.is_skipped != b.is_skipped:
        return (
            "If a loss scaler skipped it, compare the scales: a resume must load the scaler's "
            "state_dict too."
        )
    unseen = ""
    if cause.kind in ("gradients", "random_state") and not outcome.has_compared_batches:
        unseen = " The batches could not be compared, so the data may differ too."
    if resumed:
        return _AFTER_A_RESUME[cause.kind] + unseen
    if cause.kind == "weights" and a.number + span.shift == span.first:
        return "Look at the seed, at the initialization, and at any checkpoint that was loaded."
    if cause.kind == "data" and detail.has_other_samples is False:
        return "Look for samples that were edited, and at the preprocessing and the augmentation."
    if cause.kind == "gradients" and unseen and a.number + span.shift > span.first + 1:
        return (
            "Look at this step's batch, which could not be compared, and then at code that acts "
            "from this step on."
        )
    if cause.kind == "gradients" and (outcome.factor or _parts(a) != _parts(b)):
        return (
            "Look at how the loss is scaled and averaged over micro-batches and ranks. A mean of "
            "means is wrong if they hold unequal numbers of tokens, and BatchNorm sees only its "
            f"own.{unseen}"
        )
    return _OTHERWISE[cause.kind] + unseen


def describe_rounding(parting: Parting, span: Span) -> str:
    cause = parting.causes[0]
    return (
        f"The runs differ by rounding alone over {_steps(span)}: it begins at step "
        f"{parting.a.number + span.shift}, in {_NOUNS[cause.kind]}, by {_size(cause)}."
    )


def advise_on_rounding(outcome: Outcome) -> str:
    precision, is_seen = outcome.precision
    advice = (
        "Rounding grows as a run goes on, so the curves may drift apart. For equal bits, use the "
        "same kernels, threads, ranks and accumulation."
    )
    if precision == "float32":
        return advice
    if is_seen:
        return (
            f"{advice} In {precision} a small change can hide in the rounding, so compare a few "
            "steps in float32 to be sure."
        )
    return (
        f"{advice} The arithmetic was not seen, so a gap as large as that of bfloat16 was allowed. "
        "To be sure, compare a few steps of the uncompiled model, and give each step its loss."
    )


def describe_same(span: Span) -> str:
    return f"The runs are the same over {_steps(span)}."


def describe_idle(outcome: Outcome, span: Span) -> Iterator[str]:
    nouns = _NOUNS | {"random_state": f"{_generators(outcome.idle_generators)} random state"}
    is_unexplained = outcome.real and outcome.real.causes[0].kind == "gradients"
    for kind, number in outcome.idle.items():
        note = (
            f"At step {number + span.shift} they differed in {nouns[kind]}, with no effect there."
        )
        # Python's and NumPy's are not read on every step, so a first draw can go unseen.
        if kind == "random_state" and is_unexplained:
            note += " That is the cause if the program draws from it later, so seed it."
        yield note


def _generators(names: Iterable[str]) -> str:
    return _listed([_GENERATORS.get(name, "another") for name in names])


def _describe(cause: Cause, parting: Parting, outcome: Outcome, names: tuple[str, str]) -> str:
    detail: Any = cause.detail
    a, b, _ = parting
    if isinstance(detail, OtherModel):
        shown = cause.parameters[:_SHOWN_PARAMETERS]
        more = [f"{detail.unmatched - len(shown)} more"] if detail.unmatched > len(shown) else []
        return f"one of them lacks {_listed(shown + more)}, or has another shape there"
    if cause.kind == "settings" and detail.name == "skipped":
        return f"only {names[b.is_skipped]} skips the step"
    if cause.kind == "settings":
        ours, theirs = _spelled_apart(*detail.values)
        name = {"lr": "the learning rate", "optimizer": "the optimizer"}.get(
            detail.name, detail.name
        )
        is_for_all = len(detail.parameters) == len(a.model.parameters)
        whose = "" if is_for_all else f" for {_some(detail.parameters)}"
        return f"{name}{whose} is {ours} in {names[0]} and {theirs} in {names[1]}"
    if cause.kind == "weights":
        return f"the weights differ by {_size(cause)}"
    if cause.kind == "optimizer_state":
        for step, name in zip((a, b), names, strict=True):
            if len(step.sample) == 1 and len(step.state) <= 1:
                return (
                    f"the optimizer of {name} has no state, where the other has {_listed(detail)}"
                )
        return (
            f"the optimizer's {_listed(detail)} differ{'s' if len(detail) == 1 else ''} by "
            f"{_size(cause)}"
        )
    moved = f", which moves the gradients by {_size(cause)}" if math.isfinite(cause.gap) else ""
    if cause.kind == "data":
        what = {
            True: "the batch holds other samples",
            False: "the batch has the same indices but other contents",
            None: "the batch differs",
        }
        return what[detail.has_other_samples] + moved
    if cause.kind == "random_state":
        return f"{_generators(detail)} random state differs{moved}"
    if not math.isfinite(cause.gap):
        broken = names[math.isfinite(a.total[0, 0])]
        return f"only in {broken} are the gradients not finite" + (
            f", as in {_some(cause.parameters)}" if cause.parameters else ""
        )
    if outcome.factor:
        return f"the gradients of {names[1]} are {outcome.factor:.4g} times those of {names[0]}"
    same = (
        ", though the batch is the same"
        if outcome.has_compared_batches and "data" not in outcome.idle
        else ""
    )
    return f"the gradients differ by {_size(cause)}{same}"


def _size(cause: Cause) -> str:
    size, shown = _share(cause.gap), _listed(cause.parameters[:_SHOWN_PARAMETERS])
    if cause.is_sampled:
        return f"{size} (in {shown}, the only parameter that both runs recorded then)"
    return f"{size} (most in {shown})" if shown else size


def _share(gap: float) -> str:
    if not math.isfinite(gap):
        return "values that are not finite"
    if gap < 1e-3:
        return f"a share of {gap:.0e}"
    return f"{100 * gap:.0f}%" if gap >= 0.1 else f"{100 * gap:.2g}%"


def _some(names: list[str]) -> str:
    more = len(names) - _SHOWN_PARAMETERS
    return _listed([*names[:_SHOWN_PARAMETERS], *([f"{more} more"] if more > 0 else [])])


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def _spelled_apart(a: object, b: object) -> tuple[str, str]:
    if isinstance(a, float) and isinstance(b, float):
        digits = next((n for n in range(4, 17) if f"{a:.{n}g}" != f"{b:.{n}g}"), 17)
        return f"{a:.{digits}g}", f"{b:.{digits}g}"
    return str(a), str(b)


def _parts(step: Step) -> int:
    return step.model.ranks * (step.batch.micro_batches if step.batch else 1)


def _steps(span: Span) -> str:
    return f"step {span.first}" if span.first == span.last else f"steps {span.first} to {span.last}"

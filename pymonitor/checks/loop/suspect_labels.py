"""The loss can fall while the model learns the wrong thing.

The labels are the targets that torch's loss functions are given, or else a language model's own
argument. They are copied on their device, and judged on the host once they have arrived there.
"""

from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pymonitor.capture.loss_calls import LossCall
from pymonitor.checks.loop.helpers import token_inputs
from pymonitor.checks.loop.helpers.class_counts import ClassCounts, Missing
from pymonitor.checks.loop.helpers.end_token import MIN_TEXTS, TextEndings, Tokens, Untaught
from pymonitor.checks.loop.helpers.readback import can_read, read
from pymonitor.checks.loop.helpers.token_inputs import TokenListener, TokenLoss
from pymonitor.checks.loop.helpers.view import FOLLOW_UP, INTERVAL, Loop, LoopCheck
from pymonitor.diagnosis.finding import found, joined
from pymonitor.diagnosis.registry import Check
from pymonitor.records import Finding, Severity

# A class that has not come yet still may, as in continual learning. So that finding, which alone
# has no `origin`, is kept up to date but is not announced while the run goes on.
CHECK = Check(
    code="suspect_labels",
    reads=("loop",),
    headline="the labels teach the wrong thing",
    advice="Check how the labels are made and split",
    role="cause",
    precedence=15,
    once_per=("cause",),
    is_event=True,
    hindsight_steps=1_000_000_000,
)

# Targets that equal the inputs in so many places where the next token differs are no chance.
_MIN_EQUAL_PLACES = 32
# A decoder's input has this share of the targets one place later, even if some words are dropped.
_SHIFTED = 1 / 2
# While classes are missing, all of these first steps are heard, and then one stretch in eight.
# The period is a prime, so that it does not keep to one part of each epoch.
_STEPS_IN_FULL, _PAUSE = 512, 127 - INTERVAL
_MAX_HEADS, _MAX_LABELS_A_STRETCH = 4, 2**16
_NAMED_CLASSES, _LISTED_CLASSES = 10, 32  # in the message, and in the evidence


def watch(loop: Loop) -> LoopCheck:
    has_tokens = loop.module is not None and token_inputs.takes_tokens(loop.module)
    # Most of a vocabulary may well be unused.
    if not (has_tokens and (yield from _watch_tokens(loop))):
        yield from _watch_classes(loop)


class _Text(NamedTuple):
    inputs: Tokens
    targets: Tokens
    mask: Tokens | None
    ignored: int

    def agreement(self, shift: int) -> tuple[int, int]:
        """How many labels equal the input so many places later, and how many have one there."""
        inputs = self.inputs[:, shift:][:, : self.targets.shape[1]]
        targets = self.targets[:, : inputs.shape[1]]
        is_label = targets != self.ignored
        return int((is_label & (targets == inputs)).sum()), int(is_label.sum())

    def matches(self, shift: int) -> bool:
        equal, labels = self.agreement(shift)
        return equal == labels > 0


def _watch_tokens(loop: Loop) -> Generator[int, None, bool]:
    """Returns whether there is a label for each token."""
    assert loop.module is not None
    step, endings = loop.step + 1, TextEndings(token_inputs.end_tokens(loop.module))
    equal_places, skipping_places, runs_causally, is_by_token = 0, 0, False, False
    for look in range(MIN_TEXTS):  # which is enough for one text a step
        if loop.module is None or (look >= FOLLOW_UP and not is_by_token):
            break
        with loop.hooks(__name__) as hooks:
            listener = TokenListener(loop.module, hooks)
            yield 1
        losses, corners = listener.losses or listener.labels_given, listener.mask_corners
        runs_causally |= listener.recurs_forwards
        del listener  # and with it any of the program's own tensors
        if corners is not None:
            first, future, past, last = yield from read(corners)
            runs_causally |= first == past == last != future
        for loss in losses:
            is_by_token, texts = True, (yield from _read_texts(loss))
            if places := _places_equal_to_inputs(texts):
                equal_places += places
            elif text := next((text for text in texts if text.matches(shift=1)), None):
                endings.add(*text)
            elif not endings.texts and (text := next((t for t in texts if t.matches(2)), None)):
                shifted, labels = text.agreement(shift=1)
                skipping_places += labels - shifted
            elif any(text.agreement(shift=0)[1] for text in texts):
                return True  # such as tags, or masked tokens
        if endings.is_taught or endings.texts >= MIN_TEXTS:
            break
        # Heads that predict further tokens on purpose have other shifts beside this one.
        if look and skipping_places >= _MIN_EQUAL_PLACES and not endings.texts:
            loop.reports.report(_shifted_twice(step))
            break
        if look and equal_places >= _MIN_EQUAL_PLACES and not endings.texts:
            if runs_causally or (loop.module and token_inputs.is_causal(loop.module)):
                loop.reports.report(_equal_to_inputs(step))
            break
    if untaught := endings.untaught():
        loop.reports.report(_end_token(step, untaught))
    return is_by_token


def _read_texts(loss: TokenLoss) -> Generator[int, None, list[_Text]]:
    parts = [part for pairing in loss.pairings for part in pairing if part is not None]
    arrays = iter((yield from _read_all(parts)))
    return [
        _Text(next(arrays), next(arrays), None if mask is None else next(arrays), loss.ignored)
        for _, _, mask in loss.pairings
    ]


def _places_equal_to_inputs(texts: list[_Text]) -> int:
    """None, if another input has the targets shifted. The model then copies from an encoder."""
    equal = next((text for text in texts if text.matches(shift=0)), None)
    if equal is None:
        return 0
    for text in (text for text in texts if not text.matches(shift=0)):
        shifted, labels = text.agreement(shift=1)
        if shifted > _SHIFTED * labels:
            return 0
    shifted, labels = equal.agreement(shift=1)
    return labels - shifted


def _read_all(tensors: list[Tensor]) -> Generator[int, None, list[Tokens]]:
    """In one copy for each device."""
    arrays: dict[int, Tokens] = {}
    for device in {tensor.device for tensor in tensors}:
        here = [tensor for tensor in tensors if tensor.device == device]
        numbers = np.array((yield from read(torch.cat([t.flatten() for t in here]))), np.int64)
        parts = np.split(numbers, np.cumsum([tensor.numel() for tensor in here[:-1]], dtype=int))
        arrays |= {id(t): part.reshape(t.shape) for t, part in zip(here, parts, strict=True)}
    return [arrays[id(tensor)] for tensor in tensors]


class _Labels(NamedTuple):
    values: Tensor
    classes: int
    ignored: int
    is_training: bool


class _LabelListener:
    def __init__(self, model: nn.Module) -> None:
        # A score for each class comes from a layer, and a contrastive loss's does not.
        shapes = (p.shape for p in model.parameters() if not nn.parameter.is_lazy(p))
        self._widths = {shape[0] for shape in shapes if shape}
        # A head as wide as an embedding predicts a token or an item. Two rows are for segments.
        embeddings = (module for module in model.modules() if isinstance(module, nn.Embedding))
        self._widths -= {module.num_embeddings for module in embeddings} - {2}
        self._heard: list[_Labels] = []
        self._room = _MAX_LABELS_A_STRETCH

    def __call__(self, call: LossCall) -> None:
        if (ignored := call.ignore_index) is None or len(shape := call.arguments[0].shape) < 2:
            return
        size = shape[1] if shape[2:] else shape[0]
        if shape[1] in self._widths and size <= self._room and can_read(labels := call.target):
            self._room -= size
            values = _classes_in(labels, shape[1], ignored) if shape[2:] else labels.clone()
            self._heard.append(_Labels(values, shape[1], ignored, call.result.requires_grad))

    def take(self) -> list[_Labels]:
        heard, self._heard, self._room = self._heard, [], _MAX_LABELS_A_STRETCH
        return heard


def _classes_in(masks: Tensor, classes: int, ignored: int) -> Tensor:
    """Each once, since the pixels of one image are no separate chances for a class to come."""
    labels = masks.flatten().long()
    present = labels.new_full((classes + 1,), ignored)
    return present.scatter_(0, labels.where(labels != ignored, classes), labels)[:classes]


def _watch_classes(loop: Loop) -> LoopCheck:
    """It ends once every class has come, which for shuffled data takes a few steps."""
    if loop.module is None:
        return
    step, listener, stretch = loop.step + 1, _LabelListener(loop.module), 1
    heads: dict[int, ClassCounts] = {}
    said: tuple[Missing, Finding] | None = None
    while not (heads and all(counts.is_complete for counts in heads.values())):
        with loop.hooks(__name__) as hooks:
            hooks.on_loss_calls(listener)
            yield stretch
            heard = listener.take()
            arrays = yield from _read_all([labels.values for labels in heard])
        for (_, classes, ignored, is_training), array in zip(heard, arrays, strict=True):
            if classes not in heads and is_training and len(heads) < _MAX_HEADS:
                heads[classes] = ClassCounts(classes)
            if classes in heads:
                heads[classes].add(array, ignored, is_training)
        if not heads and stretch > FOLLOW_UP:
            return
        said = _bring_up_to_date(loop, step, heads, said)
        stretch = min(2 * stretch, INTERVAL)
        if loop.age > _STEPS_IN_FULL:
            yield _PAUSE


def _bring_up_to_date(
    loop: Loop, step: int, heads: dict[int, ClassCounts], said: tuple[Missing, Finding] | None
) -> tuple[Missing, Finding] | None:
    gaps = ((counts.missing(), counts) for counts in heads.values())
    missing, counts = next((gap for gap in gaps if gap[0]), (None, None))
    if said and said[0] == missing:
        return said
    if said:
        loop.reports.withdraw(said[1])
    if not (missing and counts):
        return None
    loop.reports.report(finding := _classes_never_seen(step, missing, len(counts.labels)))
    return missing, finding


def _equal_to_inputs(step: int) -> Finding:
    message = (
        "The targets equal the input tokens, place for place, in a model that reads from left to "
        "right. It learns to repeat the token that it was just given, so the loss falls to nothing "
        "and generation repeats itself. Shift the targets by one place, as in "
        "cross_entropy(scores[:, :-1], tokens[:, 1:])."
    )
    return _found("warning", step, message, "equal_to_inputs", origin="tokens")


def _shifted_twice(step: int) -> Finding:
    message = (
        "The targets equal the input tokens two places later, so the model learns the token after "
        "the next. The labels are probably shifted twice: Transformers' models shift them "
        "themselves, and take labels that equal input_ids."
    )
    return _found("warning", step, message, "equal_to_inputs", origin="tokens", shift=2)


def _end_token(step: int, untaught: Untaught) -> Finding:
    token, severity, is_in_text, texts = untaught
    message = (
        f"The end token, {token}, follows the labelled text but is never a label, in the {texts} "
        "samples that were looked at. So the model does not learn to stop. This happens when the "
        "end token is also the padding, whose labels are masked. Pad with another token, or mask "
        "the labels by position and not by the token's id."
    )
    if not is_in_text:
        message += " Also check that each text has an end token before its padding."
    evidence = {"origin": "tokens", "token": token, "samples": texts}
    return _found(severity, step, message, "end_token_never_a_label", **evidence)


def _classes_never_seen(step: int, missing: Missing, outputs: int) -> Finding:
    classes, severity, are_held_out = missing
    was, noun = ("were", "classes") if classes[1:] else ("was", "class")
    message = (
        f"{len(classes)} of the model's {outputs} classes {was} never a training label, though the "
        f"others came again and again: {noun} {joined(classes, _NAMED_CLASSES)}. "
        f"{'The held-out labels have some of these. ' if are_held_out else ''}"
        "The model cannot learn a class that it never sees. If the data is sorted by class, "
        "shuffle it before it is split or cut short."
        f"{'' if are_held_out else ' If the data has no such class, make the last layer smaller.'}"
    )
    evidence = {
        "classes": list(classes[:_LISTED_CLASSES]),
        "count": len(classes),
        "outputs": outputs,
    }
    return _found(severity, step, message, "classes_never_seen", **evidence)


def _found(severity: Severity, step: int, message: str, cause: str, **evidence: Any) -> Finding:
    return found(CHECK.code, severity, step, message, cause=cause, **evidence)

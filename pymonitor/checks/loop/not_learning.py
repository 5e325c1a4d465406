"""Measures what `checks/curve/not_learning.py` judges, on a few steps and from small samples.

A blind guess is the model's own mean prediction, given for every sample. So its loss comes from the
program's loss function with the program's options, whatever the classes' shares or the targets'
scale. The agreement is the cosine between two successive gradients.
"""

import math

import torch
from torch import Tensor

from pymonitor.backends.scalars import Scalar
from pymonitor.capture.loss_calls import LossCall
from pymonitor.checks.loop.helpers.readback import can_read, read
from pymonitor.checks.loop.helpers.view import Loop, LoopCheck
from pymonitor.model import shards
from pymonitor.step_facts import Agreement, Guess

# The steps between two looks are this share of the run so far, within these limits.
_SHARE_OF_RUN, _FEWEST_STEPS, _MOST_STEPS = 1 / 16, 6, 200
# Of the predictions. A language model's are gigabytes, and a copy could cost it the run.
_MAX_PREDICTIONS = 2**21
_FEWEST_SAMPLES = 2
# Of a step: the terms of its loss, or its first micro-batches.
_MAX_CALLS = 4
_TAKE_LOGITS = ("cross_entropy", "binary_cross_entropy_with_logits")
# Of the gradients. The cosine of two such samples is off by about 0.01.
_TENSORS, _ELEMENTS_A_TENSOR = 8, 1024


def watch(loop: Loop) -> LoopCheck:
    guesser = _Guesser()
    while True:
        before = _sample_gradients(loop)
        with loop.hooks(__name__) as hooks:
            guesser.begin_step()
            hooks.on_loss_calls(guesser.add)
            yield 1
        loss = loop.inputs.found_loss if loop.inputs.loss is None else loop.inputs.loss
        guess, agreement = guesser.end_step(loss), _compare(before, _sample_gradients(loop))
        del before
        if guess is not None and _are_finite(figures := (yield from read(guess))):
            loop.inputs.facts.guess = Guess(*figures)
        if agreement is not None and _are_finite(figures := (yield from read(agreement))):
            loop.inputs.facts.agreement = Agreement(*figures)
        yield int(min(max(_SHARE_OF_RUN * loop.age, _FEWEST_STEPS), _MOST_STEPS))


class _Guesser:
    """It adds up a step's first few calls, and keeps nothing of the program's."""

    def __init__(self) -> None:
        self._means: dict[int, Tensor] = {}  # for each of those calls, at the look before
        self.begin_step()

    def begin_step(self) -> None:
        self._figures: list[Tensor | None] = []

    def add(self, call: LossCall) -> None:
        if len(self._figures) < _MAX_CALLS and call.result.requires_grad:
            self._figures.append(self._measure(call, len(self._figures)))

    def end_step(self, loss: Scalar | None) -> Tensor | None:
        calls, known = len(self._figures), [each for each in self._figures if each is not None]
        self.begin_step()
        places = {each.device for each in (*known, loss) if isinstance(each, Tensor)}
        if loss is None or len(places) != 1 or not 0 < len(known) == calls:
            return None
        figures = sum(known[1:], known[0])
        return torch.cat([figures[:2], loss / figures[2:]])

    def _measure(self, call: LossCall, place: int) -> Tensor | None:
        """The losses of the guess and of the model on some of the rows, and the call's own."""
        whole, has_rows = call.prediction, call.prediction.ndim > (call.ignore_index is not None)
        if not (has_rows and can_read(whole) and whole.numel()):
            return None
        rows = slice(None, None, math.ceil(whole.numel() / _MAX_PREDICTIONS))
        if len(prediction := whole[rows].float()) < _FEWEST_SAMPLES:
            return None
        earlier = self._means.get(place)
        mean = self._means[place] = prediction.mean(0)
        # In data that is sorted, a batch's own mean would tell much about each of its samples.
        if earlier is not None and (earlier.shape, earlier.device) == (mean.shape, mean.device):
            mean = (earlier + mean) / 2
        guessed = call.on_rows(rows, mean.expand_as(prediction)).mean()
        if call.name in _TAKE_LOGITS:
            # A model that has blown up has a mean that is far worse than even odds.
            guessed = guessed.minimum(call.on_rows(rows, torch.zeros_like(prediction)).mean())
        # With one target for all, as when a rare class is absent, the inputs cannot matter.
        targets = call.target[rows]
        guessed = guessed.where((targets != targets[:1]).any(), math.nan)
        own, reported = call.on_rows(rows, prediction).mean(), call.result.detach().mean()
        return torch.stack([guessed, own, reported.float()])


def _sample_gradients(loop: Loop) -> Tensor | None:
    """The last tensor is among them, since its gradient has passed through nothing."""
    trained = loop.trained()
    parts: list[Tensor] = []
    for param in trained[:: -(len(trained) // _TENSORS + 1)]:
        assert param.grad is not None
        gradient = shards.local(param.grad).detach()
        is_dense = can_read(gradient) and gradient.is_floating_point() and gradient.numel()
        if (
            is_dense
            and _fills_its_memory(gradient)
            and all(p.device == gradient.device for p in parts)
        ):
            stride = gradient.numel() // _ELEMENTS_A_TENSOR | 1  # odd, so not a row's length
            parts.append(gradient.as_strided((gradient.numel() // stride,), (stride,)))
    return torch.cat(parts).float() if parts else None


def _fills_its_memory(tensor: Tensor) -> bool:
    is_image = tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
    return is_image or tensor.is_contiguous()


def _compare(before: Tensor | None, now: Tensor | None) -> Tensor | None:
    if before is None or now is None or (before.shape, before.device) != (now.shape, now.device):
        return None
    before, now = before.double(), now.double()
    lengths = (before.norm() * now.norm()).clamp_min(torch.finfo(torch.float64).tiny)
    return torch.stack([before.dot(now) / lengths, (before.eq(0) & now.eq(0)).double().mean()])


def _are_finite(figures: list[float]) -> bool:
    return all(map(math.isfinite, figures))

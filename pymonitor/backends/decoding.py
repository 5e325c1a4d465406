"""Makes a `StepRecord` of the words that native code wrote, and of what stayed on the host."""

import dataclasses
import math
import struct
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pymonitor import _native
from pymonitor.backends.fingerprint import StepFingerprint, detail_interval
from pymonitor.backends.measurement import Measurement
from pymonitor.backends.weight_stats import WeightContext, WeightStats
from pymonitor.model.table import Rows
from pymonitor.records import ACTIONS, EMPTY, REASONS, FrozenDict, StepRecord
from pymonitor.step_facts import StepFacts

_HEADER = struct.Struct("=qqdqqqqdddqdqqqqq")  # Record in csrc/core/record.h
_WEIGHT_WORDS = _native.WEIGHT_STATS_WORDS
_TOKENS, _FOUND_LOSS = 0, 1  # no metric can have these names
# A frozen dataclass sets each field through a call, which was most of the time that decoding took.
_UnfrozenRecord = dataclasses.make_dataclass(
    "_UnfrozenRecord", [field.name for field in dataclasses.fields(StepRecord)], slots=True
)


class StepContext(NamedTuple):
    """What the host knows about a step. It waits on the host until the step's record arrives."""

    rows: Rows
    ranks: Sequence[int] = ()
    facts: StepFacts | None = None
    metrics: Mapping[str, float] = EMPTY
    tokens: float | None = None
    found_loss: float | None = None
    # The metrics whose values come from the device, in the record, with _TOKENS and _FOUND_LOSS.
    deferred: Sequence[str | int] = ()
    weights: WeightContext = WeightContext()


def split_context(measured: Measurement) -> tuple[StepContext, Tensor | None]:
    """What stays on the host, and the deferred values as one tensor."""
    inputs, ranks = measured.inputs, measured.exchange.members if measured.exchange else ()
    facts = None if inputs.is_captured else inputs.facts
    context = StepContext(measured.rows, ranks, facts)
    if measured.weight_check:
        context = context._replace(weights=measured.weight_check.context)
    if not inputs.metrics and inputs.tokens is None and inputs.found_loss is None:
        return context, None
    known: dict[Any, Any] = {
        _TOKENS: inputs.tokens,
        _FOUND_LOSS: inputs.found_loss,
        **inputs.metrics,
    }
    deferred = {name: value for name, value in known.items() if isinstance(value, Tensor)}
    known.update(dict.fromkeys(deferred))
    tokens, loss = known.pop(_TOKENS), known.pop(_FOUND_LOSS)
    context = context._replace(
        metrics=FrozenDict(known), tokens=tokens, found_loss=loss, deferred=tuple(deferred)
    )
    return context, torch.stack(list(deferred.values())).double() if deferred else None


def decode(words: bytes, find_context: Callable[[int, int], StepContext]) -> Iterator[StepRecord]:
    """Reads records as the ring holds them. `find_context` gets each one's context id and clock."""
    offset = 0
    while offset < len(words):
        header = _HEADER.unpack_from(words, offset)
        offset += _HEADER.size
        context = find_context(header[1], header[3])
        fingerprint, metrics, masks, tensors, weights = header[-5:]
        body_end = offset + 8 * (metrics + masks + 2 * tensors + weights * _WEIGHT_WORDS)
        start, offset = offset, body_end + 8 * fingerprint
        if fingerprint:
            context = _with_fingerprint(context, header[0], words[body_end:offset])
        if not (metrics or masks or tensors or weights):
            yield _assemble(header, context, (), (), (), ())
            continue
        norms, counts = metrics + masks, metrics + masks + tensors
        body = struct.unpack_from(f"={counts}d{tensors}q", words, start)
        parts = body[:metrics], body[metrics:norms], body[norms:counts], body[counts:]
        record = _assemble(header, context, *parts)
        if weights:
            stats = np.frombuffer(words, np.float64, weights * _WEIGHT_WORDS, start + 8 * len(body))
            record = _with_weights(record, WeightStats.of(stats), context)
        yield record


def decode_latest(header: bytes, context: StepContext, measured: Measurement) -> StepRecord:
    """The newest record, whose norms are still where they were measured."""
    gradients = slice(measured.rows.gradients.start, measured.rows.gradients.stop)
    fields = _HEADER.unpack(header)
    record = _assemble(
        fields,
        context,
        [] if measured.metric_values is None else measured.metric_values.tolist(),
        measured.exchange.message[: measured.mask_words].tolist() if measured.exchange else [],
        measured.norms[gradients].tolist(),
        measured.nonfinite[gradients].tolist(),
    )
    if not (fields[-1] and measured.weight_check):
        return record
    stats = WeightStats.of(np.array(measured.weight_check.stats.tolist()))
    return _with_weights(record, stats, context)


def summarize_losses(stats: _native.LossStats) -> dict[str, float | None]:
    count = stats.count
    return {
        "loss_mean": stats.mean if count else None,
        "loss_std": math.sqrt(stats.squared_deviations / (count - 1)) if count > 1 else None,
        "loss_min": stats.min if count else None,
        "loss_max": stats.max if count else None,
        "loss_ema": stats.ema if count else None,
    }


def _with_fingerprint(context: StepContext, step: int, words: bytes) -> StepContext:
    facts, tensors = context.facts, len(context.rows.gradients)
    if facts is None:  # a graph was replayed, so the host knows nothing of the step
        facts = StepFacts(fingerprint=StepFingerprint(step % detail_interval(step, tensors) == 0))
        context = context._replace(facts=facts)
    if facts.fingerprint:
        facts.fingerprint.receive(words, tensors)
    return context


def _with_weights(record: StepRecord, stats: WeightStats, context: StepContext) -> StepRecord:
    names, is_sampled = context.rows.parameter_names, _native.is_sampled(record.step)
    facts = record._facts
    drift = stats.drift(names, context.weights)
    rounding = None if record.action == "skip" else stats.rounding(names, context.weights)
    if drift or rounding:
        facts = dataclasses.replace(facts or StepFacts(), drift=drift, rounding=rounding)
    return dataclasses.replace(
        record,
        weight_norms=stats.norms(names) if is_sampled else EMPTY,
        update_ratios=stats.ratios(names) if is_sampled else EMPTY,
        _facts=facts,
    )


def _assemble(
    header: tuple[Any, ...],
    context: StepContext,
    values: Sequence[float],
    masks: Sequence[float],
    norms: Sequence[float],
    counts: Sequence[int],
) -> StepRecord:
    step, _, began, _, action, reason, has_loss, loss, norm, coef, layer = header[:11]
    shared_input, _, _, masked, _, _ = header[11:]
    facts = context.facts
    if shared_input:
        facts = dataclasses.replace(facts or StepFacts(), shared_input=shared_input)
    if not has_loss:
        loss = context.found_loss
    rows, metrics, tokens = context.rows, context.metrics, context.tokens
    grad_norms, nonfinite = _by_name(rows.parameter_names, norms, counts) if norms else (EMPTY,) * 2
    if values:
        arrived: dict[Any, float] = dict(zip(context.deferred, values, strict=True))
        tokens, loss = arrived.pop(_TOKENS, tokens), arrived.pop(_FOUND_LOSS, loss)
        metrics = FrozenDict({**metrics, **arrived})
    record = _UnfrozenRecord(
        step=step,
        action=ACTIONS[action],
        reason=REASONS[reason],
        loss=loss,
        grad_norm=norm,
        clip_coef=coef,
        grad_norms=grad_norms,
        nonfinite=nonfinite,
        metrics=metrics,
        tokens=tokens,
        time=began or time.time(),
        layer=rows.layer_names[layer] if layer >= 0 else None,
        ranks=_ranks_at_fault(REASONS[reason], masks, context.ranks) if masked else (),
        _facts=facts,
        weight_norms=EMPTY,
        update_ratios=EMPTY,
    )
    record.__class__ = StepRecord
    return record  # type: ignore[no-any-return]


def _ranks_at_fault(
    reason: str | None, masks: Sequence[float], members: Sequence[int]
) -> tuple[int, ...]:
    """Reads the masks that Message::fill in csrc/core/message.h writes."""
    length, width = len(masks) // _native.RANK_MASKS, _native.RANKS_PER_WORD
    bad_forward, bad_gradient, high_loss = (
        tuple(
            members[index * width + bit]
            for index, word in enumerate(masks[start : start + length])
            for bit in range(int(word).bit_length())
            if int(word) >> bit & 1
        )
        for start in range(0, len(masks), length)
    )
    if reason in ("nonfinite_loss", "running_stats"):
        return bad_forward
    # Once gradients are averaged, every rank has the NaN.
    if reason in ("overflow", "nonfinite_grad") and len(bad_gradient) < len(members):
        return bad_gradient
    return high_loss


def _by_name(
    names: Sequence[str], norms: Sequence[float], counts: Sequence[int]
) -> tuple[FrozenDict[float], FrozenDict[int]]:
    if not any(counts):
        return FrozenDict(zip(names, norms, strict=True)), EMPTY
    rows = [row for row in zip(names, norms, counts, strict=True) if row[2] != _native.ABSENT]
    return (
        FrozenDict({name: norm for name, norm, _ in rows}),
        FrozenDict({name: count for name, _, count in rows if count}),
    )

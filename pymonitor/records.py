"""What pymonitor hands back: the record of a step, and a finding."""

import dataclasses
import html
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn, TypeVar, get_args

from pymonitor.sharing import shareable
from pymonitor.step_facts import StepFacts

# In the order of Action and Reason in csrc/core/verdict.h.
ACTIONS = ("apply", "clip", "skip")
REASONS = (
    None,
    "halted",
    "nonfinite_loss",
    "running_stats",
    "overflow",
    "nonfinite_grad",
    "grad_spike",
    "loss_spike",
    "max_norm",
    "adaptive",
    "overshoot",
)
_NOTABLE = ("running_stats", "grad_spike", "loss_spike", "nonfinite_loss", "nonfinite_grad")

Severity = Literal["info", "warning", "error"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
FROM_LOOP = (
    *("stale_gradients", "not_in_optimizer", "no_gradient", "eval_mode", "wrong_loss_input"),
    *("loss_broadcast", "lr_schedule"),
)
CODES = (
    *("already_clipped", "anomaly_mode", "bad_samples", "data_stall", "dead_run", "divergence"),
    *("epoch_boundary", "flaky_loader", "hook_leak", "loss_spike", "loss_tracks_length"),
    *("memory_growth", "nonfinite", "slowdown", "throttled", "unnormalized_input"),
    *("uncertain_reading", "rewind", *FROM_LOOP, "lost_updates", "repeated_data", "replica_drift"),
    *("crashed", "out_of_memory", "hang", "slow_rank", "not_learning", "train_mode"),
    *("suspect_labels", "overfitting", "bad_resume", "partial_load"),
)
IDENTITY_LENGTH = 16  # of a run's, in hexadecimal digits
_SHOWN_IN_A_NOTEBOOK = 8

_Value = TypeVar("_Value")


class FrozenDict(dict[str, _Value]):
    """Read-only, since sinks share a record, yet a dict to `json`, `pickle` and loggers."""

    __slots__ = ()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a StepRecord is immutable: copy this mapping with dict() to change it")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


EMPTY: FrozenDict[Any] = FrozenDict()


@dataclass(frozen=True, slots=True)
class StepRecord:
    """What was measured and decided in one call of `MonitoredOptimizer.step`.

    Attributes:
        step: Counts from 0, skipped steps included.
        action: `"apply"`, `"clip"` or `"skip"`.
        reason: Why the step was not an ordinary one, or `None`. The set of reasons may grow.
        loss: `None` if the step was given none.
        grad_norm: The norm of all gradients, before clipping.
        clip_coef: What the gradients were multiplied by: 1 unless `action` is `"clip"`.
        grad_norms: Name to gradient norm, for parameters that have a gradient. A sink gets them
            every 100 steps and on every skip or spike; otherwise the mapping is empty.
        nonfinite: Name to count of NaN and infinite elements, for the affected tensors only.
        metrics: What was passed to `log` for this step.
        tokens: The sum of the `tokens` passed to `observe`, or `None`.
        time: When `step` was called, in seconds since the epoch.
        layer: The first normalisation layer whose running statistics jumped or were not
            finite, or `None`.
        ranks: On a skip or spike over several ranks, those that saw its cause. Empty if that
            cannot be known, as when the gradients were already averaged.
        weight_norms: Name to norm before the update, for trainable parameters. It is filled on
            the first three steps and every hundredth, and empty on the others.
        update_ratios: On the same steps, the norm of each one's update over its own norm.
    """

    step: int
    action: str
    reason: str | None
    loss: float | None
    grad_norm: float
    clip_coef: float
    grad_norms: Mapping[str, float]
    nonfinite: Mapping[str, int]
    metrics: Mapping[str, float]
    tokens: float | None
    time: float
    layer: str | None
    ranks: tuple[int, ...]
    _facts: StepFacts | None = field(default=None, repr=False, compare=False)
    weight_norms: Mapping[str, float] = field(default_factory=lambda: EMPTY)
    update_ratios: Mapping[str, float] = field(default_factory=lambda: EMPTY)

    def scalars(self) -> dict[str, float]:
        """A flat dict for W&B or MLflow. Its keys are the TensorBoard tags."""
        scalars = {
            "pymonitor/grad_norm": self.grad_norm,
            "pymonitor/clip_coef": self.clip_coef,
            "pymonitor/skipped": float(self.action == "skip"),
        }
        if self.loss is not None:
            scalars["pymonitor/loss"] = self.loss
        if self.tokens is not None:
            scalars["pymonitor/tokens"] = self.tokens
        for name, norm in self.grad_norms.items():
            scalars[f"grad_norm/{name}"] = norm
        for name, norm in self.weight_norms.items():
            scalars[f"weight_norm/{name}"] = norm
        for name, ratio in self.update_ratios.items():
            scalars[f"update_ratio/{name}"] = ratio
        if self.metrics:
            scalars.update(metric_scalars(self.metrics))
        if self._facts:
            _add_facts(scalars, self._facts, self.tokens)
        return scalars


_FACTS = [field.name for field in dataclasses.fields(StepRecord)].index("_facts")


def _pickled_state(record: StepRecord) -> list[Any]:
    """The facts are a plain dict, so that a pickle names no private class."""
    state = [getattr(record, field.name) for field in dataclasses.fields(record)]
    state[_FACTS] = record._facts and record._facts.as_fields()
    return state


def _restore_state(record: StepRecord, state: list[Any]) -> None:
    """An older pickle ends before the newer fields, which keep their defaults."""
    values = list(state)
    values[_FACTS] = StepFacts.from_fields(state[_FACTS]) if state[_FACTS] else None
    StepRecord.__init__(record, *values)


# Not in the class, where Python 3.10's dataclass would replace them.
StepRecord.__getstate__ = _pickled_state  # type: ignore[method-assign,assignment]
StepRecord.__setstate__ = _restore_state  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Finding:
    """Something that happened to a run.

    Attributes:
        code: Its kind, such as `"loss_spike"`. The set of codes may grow.
        severity: `"error"` for a run that is being lost, `"warning"`, or `"info"`.
        step: Where it began, in the log's own numbering.
        message: What happened, the evidence, and what to do.
        evidence: The figures behind the message, ready for strict JSON.
    """

    code: str
    severity: Severity
    step: int
    message: str
    evidence: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.severity}: {self.code} at step {self.step}. {self.message}"

    def _repr_html_(self) -> str:
        """For notebooks. Its colours suit a dark theme too, and MathJax leaves a `$` alone."""
        colour = {"error": "#d32f2f", "warning": "#e69f00"}.get(self.severity, "#4a88c0")
        shown = as_shared(self)
        title, message, evidence = (
            html.escape(str(text).encode(errors="replace").decode())
            for text in (
                f"{self.severity.capitalize()}: {self.code}",
                shown.message,
                shown.evidence,
            )
        )
        details = f"<details><summary>Evidence</summary><code>{evidence}</code></details>"
        return (
            f'<div class="tex2jax_ignore mathjax_ignore" style="border-left:4px solid {colour};'
            f'background:{colour}1a;margin:6px 0;padding:6px 12px;overflow-wrap:anywhere">'
            f"<strong>{title}</strong> at step {self.step:d}<div>{message}</div>"
            f"{details if shown.evidence else ''}</div>"
        )

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        """A notebook's file keeps the plain form beside the one that it shows."""
        return {"text/html": self._repr_html_(), "text/plain": repr(as_shared(self))}


class Findings(list[Finding]):
    """A list that a notebook shows with the gravest first. It is pickled as a plain one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def _repr_html_(self) -> str | None:
        if not all(isinstance(item, Finding) for item in self):
            return None  # the program has put something else in
        cards = [finding._repr_html_() for finding in by_severity(self)]
        rest = cards[_SHOWN_IN_A_NOTEBOOK:]
        more = f"<details><summary>{len(rest)} more</summary>{''.join(rest)}</details>"
        shown = "".join(cards[:_SHOWN_IN_A_NOTEBOOK]) + (more if rest else "")
        return shown or "<p>No findings.</p>"

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str] | None:
        if (cards := self._repr_html_()) is None:
            return None
        return {"text/html": cards, "text/plain": repr(list(map(as_shared, self)))}


def as_shared(finding: Finding) -> Finding:
    """See Note [What is shared]. One with a code of the program's own says what that chose."""
    if finding.code not in CODES:
        return finding
    message, evidence = shareable(finding.code, finding.message, finding.evidence)
    return dataclasses.replace(finding, message=message, evidence=evidence)


def by_severity(findings: Sequence[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: -SEVERITIES.index(finding.severity))


def _add_facts(scalars: dict[str, float], facts: StepFacts, tokens: float | None) -> None:
    seconds, vitals, tracked = facts.seconds, facts.vitals, facts.tracked
    if rewind := facts.rewind:
        steps_lost = rewind["from_step"] + 1 - rewind["to_step"]
        scalars["pymonitor/rewind"] = float(steps_lost * rewind["kept"])
    if seconds is not None:
        scalars["pymonitor/step_seconds"] = seconds
    if tracked:
        scalars["pymonitor/data_wait_seconds"] = tracked.wait
    if vitals and vitals.memory is not None:
        scalars["pymonitor/memory_bytes"] = float(vitals.memory)
    if vitals and vitals.device_memory is not None:
        scalars["pymonitor/device_memory_bytes"] = float(vitals.device_memory)
    for group, rate in enumerate(facts.lr or ()):
        if rate is not None:
            scalars[f"pymonitor/lr/group{group}" if group else "pymonitor/lr"] = rate
    if seconds and tracked and tracked.samples is not None:
        scalars["pymonitor/samples_per_second"] = tracked.samples / seconds
    if seconds and tokens is not None:
        scalars["pymonitor/tokens_per_second"] = tokens / seconds


def metric_scalars(metrics: Mapping[str, float]) -> dict[str, float]:
    return {f"metrics/{name}": value for name, value in metrics.items()}


def is_notable(record: StepRecord) -> bool:
    return record.action == "skip" or record.reason in _NOTABLE


def unbroken_runs(records: Sequence[StepRecord]) -> list[Sequence[StepRecord]]:
    """Splits wherever the steps go back, as they do when a checkpoint is loaded."""
    steps = [record.step for record in records]
    breaks = [index for index in range(1, len(steps)) if steps[index] <= steps[index - 1]]
    return [records[start:end] for start, end in itertools.pairwise([0, *breaks, len(steps)])]


def describe_nonfinite(name: str, elements: int, tensors: int) -> str:
    """Words for the first of `tensors` gradients that hold non-finite values."""
    values = "1 non-finite value" if elements == 1 else f"{elements} non-finite values"
    others = f" (the first of {tensors} tensors affected)" if tensors > 1 else ""
    return f"{values} in the gradient of {name}{others}"


def describe_ranks(ranks: Sequence[int]) -> str:
    others = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{others}"


def spell_nonfinite(value: Any) -> Any:
    """Strict JSON has no NaN or infinity, and null means a missing value, so they are strings."""
    if isinstance(value, Mapping):
        return {key: spell_nonfinite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [spell_nonfinite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value

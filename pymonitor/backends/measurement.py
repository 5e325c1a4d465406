"""What a verdict rests on. csrc/bindings/step.cpp reads these fields by their names."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from pymonitor import _native
from pymonitor.backends.fingerprint import BatchDigest
from pymonitor.backends.scalars import Scalar
from pymonitor.backends.weight_check import WeightCheck
from pymonitor.model.table import Rows
from pymonitor.policy import Policy
from pymonitor.step_facts import StepFacts

_ON_SPIKE = ("clip", "skip", "log")  # in the order of OnSpike in csrc/core/verdict.h
_ON_HOST = {float, type(None)}
_scalars_of = operator.attrgetter(
    "loss", "found_loss", "tokens", "grad_scale", "found_inf", "lowest_rate", "highest_rate"
)


class OtherStages(NamedTuple):
    """See OtherStages in csrc/core/survey.h."""

    loss: Tensor
    grad_norm: Tensor
    statistics: Tensor


@dataclass
class StepInputs:
    """What the program says about a step."""

    policy: _native.Policy
    loss: Scalar | None = None
    tokens: Scalar | None = None
    metrics: dict[str, Scalar] = field(default_factory=dict)
    facts: StepFacts = field(default_factory=StepFacts)
    number: int = 0  # as its record will have it, unless it is replayed from a graph
    # From a GradScaler.
    grad_scale: Scalar = 1.0
    found_inf: Scalar = 0.0
    was_unscaled: bool = False  # by the program, so that the scale is not known
    # Over the groups of SGD. A gain is how much further momentum carries a gradient in the end.
    lowest_rate: Scalar | None = None
    highest_rate: Scalar | None = None
    lowest_gain: float = 1.0
    highest_gain: float = 1.0
    is_captured: bool = False  # in a CUDA graph
    fingerprint: Scalar = math.nan  # of the model's inputs, for the ranks to compare
    other_stages: OtherStages | None = None
    # It stands in the record if there is no `loss`, and has no say in the verdict.
    found_loss: Scalar | None = None
    amendments: Sequence[Callable[["Measurement"], None]] = ()  # before the ranks add up
    # With this, the record gets a fingerprint: of the batch, the gradients and these tensors.
    batch_digest: BatchDigest | None = None
    state: list[Tensor | None] | None = None  # until it has been measured

    def move(self, convert: Callable[[list[Tensor]], Sequence[Scalar]]) -> bool:
        """Converts all the scalars that are tensors in one call. True if there were any."""
        if not self.metrics and _ON_HOST.issuperset(map(type, _scalars_of(self))):
            return False
        places = [
            (holder, name)
            for holder in (vars(self), self.metrics)
            for name, value in holder.items()
            if isinstance(value, Tensor)
        ]
        if places:
            values = convert([holder[name] for holder, name in places])  # type: ignore[misc]
            for (holder, name), value in zip(places, values, strict=True):
                holder[name] = value
        return bool(places)


class Exchange(NamedTuple):
    """See Exchange in csrc/core/survey.h."""

    message: Tensor
    replicas: Tensor
    contrasts: Tensor
    rank: int
    members: Sequence[int]  # the job's own number for each rank


class Results(NamedTuple):
    """Each has a row for each tensor, or more."""

    norms: Tensor
    nonfinite: Tensor
    directions: Tensor  # see Note [Signed sum]


@dataclass(slots=True)
class Measurement:
    """Every tensor here is on the backend's device."""

    rows: Rows
    inputs: StepInputs
    norms: Tensor
    nonfinite: Tensor
    exchange: Exchange | None = None
    metric_values: Tensor | None = None  # those that the host has not seen
    weight_check: WeightCheck | None = None
    ring: _native.Ring | None = None
    context_id: int = 0
    time: float = 0.0
    directions: Tensor | None = None
    state_results: Results | None = None
    state_tensors: int = 0

    @property
    def mask_words(self) -> int:
        return _native.mask_words(len(self.exchange.members)) if self.exchange else 0


def native_policy(
    policy: Policy, max_norm: float = math.inf, enforces: bool = True
) -> _native.Policy:
    """`max_norm` is a trainer's, which applies beside the policy's own."""
    is_auto = policy.max_norm == "auto"
    return _native.Policy(
        max_norm if is_auto else min(float(policy.max_norm or math.inf), max_norm),
        is_auto,
        _ON_SPIKE.index(policy.on_spike if enforces else "log"),
        policy.on_nonfinite == "raise",
        min(int(policy.max_consecutive_skips or 0), 2**63 - 1),
        enforces,
    )

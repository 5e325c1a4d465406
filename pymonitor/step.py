"""The arguments of the native judges."""

from typing import NamedTuple

from torch import Tensor

from pymonitor import _native
from pymonitor.tensors import Scalar


class Exchange(NamedTuple):
    """See Exchange in csrc/core/survey.h."""

    message: Tensor
    replicas: Tensor
    rank: int
    ranks: int


class Step(NamedTuple):
    """Read by position in csrc/bindings/step.cpp. Tensors are on the judge's device."""

    policy: _native.Policy
    norms: Tensor
    nonfinite: Tensor
    # What `norms` holds: see StepInputs in csrc/core/survey.h.
    tensors: int
    layers: int = 0
    weights: int = 0
    loss: Scalar | None = None
    loss_scale: Scalar = 1.0
    overflowed: Scalar = 0.0
    sgd_rate: float | None = None
    exchange: Exchange | None = None
    metrics: Tensor | None = None  # those that the host has not seen, which travel in the record
    note: int = 0
    time: float = 0.0

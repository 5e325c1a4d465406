"""The arguments of the native judges."""

from typing import NamedTuple

from torch import Tensor

from pymonitor import _native
from pymonitor.tensors import Scalar


class Step(NamedTuple):
    """Read by position in csrc/bindings/step.cpp. Tensors are on the judge's device."""

    policy: _native.Policy
    norms: Tensor
    nonfinite: Tensor
    loss: Scalar | None
    metrics: Tensor | None  # those that the host has not seen, which travel in the record
    note: int
    time: float

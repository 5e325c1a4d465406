"""What the user has said about the coming step."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from pymonitor.backends import devices
from pymonitor.backends.measurement import StepInputs, native_policy
from pymonitor.backends.scalars import Scalar, capture_loss, capture_scalar
from pymonitor.policy import Policy
from pymonitor.records import StepFacts


class Pending:
    def __init__(self, policy: Policy) -> None:
        self._policy, self._native_policy = policy, native_policy(policy)
        self.clear()

    def clear(self) -> None:
        self.loss: Scalar | None = None
        self.tokens: Scalar | None = None
        self.metrics: dict[str, Scalar] = {}
        self._were_captured: set[bool] = set()
        self.max_norm = math.inf  # a trainer's, beside the policy's

    def observe(self, loss: object, tokens: object) -> None:
        value = capture_loss(loss)
        if tokens is not None:
            self.tokens = _add(self.tokens, capture_scalar(tokens, "tokens"))
        self.loss = _add(self.loss, value)
        self._note_capture(self.loss, self.tokens)

    def log(self, metrics: object) -> None:
        if not isinstance(metrics, Mapping):
            raise TypeError(f"metrics must map names to numbers, not be a {type(metrics).__name__}")
        captured = {}
        for name, value in metrics.items():
            if not isinstance(name, str):
                raise TypeError(f"a metric's name must be a string, not {name!r}")
            captured[name] = capture_scalar(value, f"the metric {name!r}")
        self.metrics.update(captured)
        self._note_capture(*captured.values())

    def inputs(
        self, loss: Scalar | None, scaling: Mapping[str, Any], facts: StepFacts | None
    ) -> StepInputs:
        has_limit = self.max_norm < math.inf
        return StepInputs(
            policy=native_policy(self._policy, self.max_norm) if has_limit else self._native_policy,
            loss=self.loss if loss is None else loss,
            tokens=self.tokens,
            metrics=self.metrics,
            facts=facts,
            **scaling,
        )

    def check_capture(self, is_capturing: bool) -> None:
        """A value on the other side of a capture would be used once, or be stale for ever."""
        if self._were_captured and (not is_capturing) in self._were_captured:
            self.clear()
            raise RuntimeError(
                "observe() and log() must be captured in a graph exactly when step() is. Call "
                "them next to step(), with the graph's output tensors"
            )

    def _note_capture(self, *values: Scalar | None) -> None:
        if any(isinstance(value, Tensor) and devices.is_cuda(value.device) for value in values):
            self._were_captured.add(devices.is_capturing())


def _add(total: Scalar | None, value: Scalar) -> Scalar:
    return value if total is None else total + value

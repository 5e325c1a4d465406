"""What the user has said about the coming step."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from pymonitor.backends import devices
from pymonitor.backends.measurement import StepInputs, native_policy
from pymonitor.backends.scalars import Scalar, capture_loss, capture_scalar
from pymonitor.errors import suppress_ours
from pymonitor.policy import Policy
from pymonitor.records import EMPTY
from pymonitor.step_facts import StepFacts


class Pending:
    """Attributes:
    is_used: Whether there is anything to clear.
    """

    def __init__(self, policy: Policy, enforces: bool) -> None:
        self._policy, self._enforces = policy, enforces
        self._usual_policy = native_policy(policy, enforces=enforces)
        self.clear()

    def clear(self) -> None:
        self.loss: Scalar | None = None
        self.tokens: Scalar | None = None
        self.metrics: dict[str, Scalar] = {}
        self._were_captured: set[bool] = set()
        self._native_policy, self.is_used = self._usual_policy, False

    def limit_norm(self, max_norm: float) -> None:
        """In the place of a trainer's own clipping, which would spread a NaN and hide a spike."""
        self.is_used = True
        self._native_policy = native_policy(self._policy, float(max_norm), self._enforces)

    def only_watch(self) -> None:
        """For a step that can no longer be held back."""
        self.is_used, self._native_policy = True, native_policy(self._policy, enforces=False)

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

    def log_evaluations(self, found: Mapping[Any, object]) -> None:
        """The program did not ask for these, so one that is no number is left out."""
        for name, value in found.items():
            with suppress_ours(TypeError), suppress_ours(ValueError):
                self.metrics[str(name)], self.is_used = capture_scalar(value, "a metric"), True

    def inputs(self, number: int, loss: Scalar | None, scaling: Mapping[str, Any]) -> StepInputs:
        loss = self.loss if loss is None else loss
        metrics, facts = self.metrics if self.is_used else EMPTY, StepFacts()
        facts.unguarded = not self._enforces
        inputs = StepInputs(self._native_policy, loss, self.tokens, metrics, facts, number)
        if scaling:
            vars(inputs).update(scaling, was_unscaled="grad_scale" not in scaling)
        return inputs

    def check_capture(self, is_capturing: bool) -> None:
        """A value on the other side of a capture would be used once, or be stale for ever."""
        if self._were_captured and (not is_capturing) in self._were_captured:
            self.clear()
            raise RuntimeError(
                "observe() and log() must be captured in a graph exactly when step() is. Call "
                "them next to step(), with the graph's output tensors"
            )

    def _note_capture(self, *values: Scalar | None) -> None:
        self.is_used = True
        if any(isinstance(value, Tensor) and devices.is_cuda(value.device) for value in values):
            self._were_captured.add(devices.is_capturing())


def _add(total: Scalar | None, value: Scalar) -> Scalar:
    return value if total is None else total + value

"""The wrapper that users hold."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pymonitor.guard.delegate import DelegatingOptimizer
from pymonitor.guard.eligibility import check_wrappable
from pymonitor.guard.guard import Guard
from pymonitor.guard.torch_internals import delegates_hooks
from pymonitor.monitor import Monitor
from pymonitor.ops import summarize_losses
from pymonitor.policy import Policy
from pymonitor.records import StepRecord
from pymonitor.telemetry.destinations import Destinations
from pymonitor.telemetry.writer import DEFAULT_TIMEOUT
from pymonitor.tensors import capture_loss, is_loss


class MonitoredOptimizer(DelegatingOptimizer):
    """Wraps an optimizer, so that each step is measured and then applied, clipped or skipped.

    Args:
        optimizer: Any `torch.optim.Optimizer` that takes one gradient a step.
        model: Gives the parameters their names.
        policy: What to do about bad steps.
        log_dir: The folder for TensorBoard events and `steps.jsonl`. Without it nothing is
            written to disk.
        name: A subfolder of `log_dir`, for programs with several optimizers.
        sinks: Callables that each receive every `StepRecord`, on a background thread.
        process_group: `"local"` to judge this process's gradients alone.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module | None = None,
        *,
        policy: Policy = Policy(),  # noqa: B008 (frozen)
        log_dir: str | os.PathLike[str] | None = None,
        name: str | None = None,
        sinks: Iterable[Callable[[StepRecord], object]] = (),
        process_group: str | None = None,
    ) -> None:
        check_wrappable(optimizer, model)
        if not isinstance(policy, Policy):
            raise TypeError(f"policy must be a pymonitor.Policy, not {type(policy).__name__}")
        destinations = Destinations.from_arguments(log_dir, name, sinks)
        self._monitor = Monitor(Guard(optimizer, model, policy), destinations)
        self._monitor.open()
        super().__init__(optimizer)

    @delegates_hooks
    def step(
        self, closure: Callable[[], Any] | None = None, *, loss: Tensor | float | None = None
    ) -> Any:
        """Measures the gradients, then applies, clips or skips the update.

        Args:
            closure: Runs once, first. Its result is returned, and is the step's loss if none was
                given or observed.
            loss: The step's loss, in place of the sum of those given to `observe`.

        Raises:
            TrainingDiverged: The policy allows no further skip.
        """
        captured = None if loss is None else capture_loss(loss)
        result = None
        if closure is not None:
            if not callable(closure):
                raise TypeError("closure must be callable: give a loss as step(loss=loss)")
            with torch.enable_grad():
                result = closure()
            if captured is None and self._monitor.guard.pending.loss is None and is_loss(result):
                captured = capture_loss(result)
        self._monitor.step(captured)
        return result

    def observe(self, loss: Tensor | float, *, tokens: Tensor | float | None = None) -> None:
        """Adds a micro-batch's loss, as it is now, and its count of tokens to the coming step."""
        self._monitor.guard.pending.observe(loss, tokens)

    def log(self, metrics: Mapping[str, Tensor | float]) -> None:
        """Attaches scalars to the coming step. Those left at the end are written by `close`."""
        self._monitor.guard.pending.log(metrics)

    def last_step(self) -> StepRecord | None:
        """The newest record, or `None` before the first step. Waits for the device."""
        return self._monitor.guard.last_step()

    def summary(self) -> dict[str, Any]:
        """Counts of steps and statistics of the finite losses. Waits for the device."""
        state = self._monitor.guard.state()
        return {
            "steps": state.steps,
            "applied": state.applied,
            "clipped": state.clipped,
            "skipped": state.skipped,
            "dropped": self._monitor.dropped,
            **summarize_losses(state.losses),
        }

    @property
    def sync_free(self) -> bool:
        """Whether `step` runs with no wait for an accelerator. It can change between steps."""
        return self._monitor.guard.sync_free

    def flush(self, timeout: float | None = 10) -> bool:
        """Waits until every step so far is in the files and sinks. False if time ran out.

        Raises:
            TrainingDiverged: The run halted on the device, and `step` has not raised it yet.
        """
        return self._monitor.flush(timeout)

    def close(self, timeout: float | None = 10) -> bool:
        """Flushes, then lets go of the files and threads. A later step opens them again."""
        return self._monitor.close(timeout)

    def __enter__(self) -> "MonitoredOptimizer":
        return self

    def __exit__(self, error_type: object, *error: object) -> None:
        self._monitor.close(DEFAULT_TIMEOUT, may_raise=error_type is None)

    def state_dict(self) -> dict[str, Any]:
        return self._monitor.guard.fused.as_if_never_switched(super().state_dict())

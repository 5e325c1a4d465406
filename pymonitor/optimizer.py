"""The wrapper that users hold."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pymonitor import _native
from pymonitor.backends.scalars import capture_loss, capture_scalar, is_loss
from pymonitor.diagnosis.filter import FindingFilter
from pymonitor.distributed.groups import GroupChoice, portable_choice, restore_choice
from pymonitor.guard import checkpoint
from pymonitor.guard.arguments import Evaluated, inner_arguments, takes_closure_first
from pymonitor.guard.delegate import SCALER_ATTRIBUTES, DelegatingOptimizer, SupportsScaling
from pymonitor.guard.eligibility import as_one_optimizer, check_wrappable
from pymonitor.guard.outline import Outline
from pymonitor.guard.recorder import Recorder
from pymonitor.guard.settings import Settings
from pymonitor.guard.step import Guard
from pymonitor.model.optimizer_list import members_of
from pymonitor.ops import summarize_losses
from pymonitor.policy import Policy
from pymonitor.records import Finding, StepRecord
from pymonitor.telemetry.close_timeout import DEFAULT_TIMEOUT
from pymonitor.telemetry.destinations import Destinations
from pymonitor.torch_internals import (
    delegates_hooks,
    is_initializing_state,
    never_compiled,
    tell_accelerate_of_overflow,
)
from pymonitor.updaters.inner import NO_ARGUMENTS, Arguments


class MonitoredOptimizer(DelegatingOptimizer):
    """Wraps an optimizer, so that each step is measured and then applied, clipped or skipped.

    Args:
        optimizer: Any `torch.optim.Optimizer` that takes one gradient a step, or a list of them
            over different parameters, which then share each verdict.
        model: Gives the parameters their names, and has its buffers protected. Without it, the
            modules that hold the parameters are searched for, and their buffers are protected.
        policy: What to do about bad steps.
        log_dir: The folder for TensorBoard events and `steps.jsonl`. Without it nothing is
            written to disk.
        name: A subfolder of `log_dir`, for programs with several optimizers.
        sinks: Callables that each receive every `StepRecord`, on a background thread.
        process_group: The ranks that must agree on each step, or `"local"` for this one alone.
            Left out, it is inferred from a DDP model or DTensor parameters.
        on_finding: Called with each new `Finding`, on a background thread.
        mute: The codes of findings to leave out, or `"all"`, which turns diagnosis off.
    """

    # Makes a GradScaler leave its scale and its flag here and always call `step`, with no wait.
    _step_supports_amp_scaling = SupportsScaling()

    def __init__(
        self,
        optimizer: Optimizer | Sequence[Optimizer],
        model: nn.Module | None = None,
        *,
        policy: Policy = Policy(),  # noqa: B008 (frozen)
        log_dir: str | os.PathLike[str] | None = None,
        name: str | None = None,
        sinks: Iterable[Callable[[StepRecord], object]] = (),
        process_group: GroupChoice = None,
        on_finding: Callable[[Finding], object] | None = None,
        mute: str | Iterable[str] = (),
    ) -> None:
        check_wrappable(optimizer, model)
        optimizer = as_one_optimizer(optimizer)
        if not isinstance(policy, Policy):
            raise TypeError(f"policy must be a pymonitor.Policy, not {type(policy).__name__}")
        destinations = Destinations.from_arguments(log_dir, name, sinks)
        listener = FindingFilter(on_finding, mute)
        self._settings = Settings(
            policy, log_dir, name, destinations.sinks, process_group, on_finding, listener.muted
        )
        # All mutable state is in these two, as Lightning's proxy keeps attribute writes to itself.
        self._guard = Guard(optimizer, model, policy, process_group)
        self._recorder = Recorder(self._guard, destinations, listener)
        self._recorder.start()
        super().__init__(optimizer)
        self._reserve_checkpoint_key()

    @delegates_hooks
    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *args: Any,
        loss: Tensor | float | None = None,
        **kwargs: Any,
    ) -> Any:
        """Measures the gradients, then applies, clips or skips the update.

        Further arguments go to the inner optimizer's `step`, and so does `loss` if it takes one.

        Args:
            closure: Runs once, first. Its result is the step's loss if none was given or observed.
            loss: The step's loss, in place of the sum of those given to `observe`.

        Returns:
            The closure's result, or else that of the inner `step`, which is `None` on a skip.

        Raises:
            TrainingDiverged: The policy allows no further skip or rewind, or the run has diverged
                under `on_divergence="raise"`.
        """
        if is_initializing_state(self._inner):
            return self._guard.inner.step()
        if not (closure is None or callable(closure) or takes_closure_first(self._inner)):
            closure, args = None, (closure, *args)
        try:
            if closure is None:
                return self._take_step(loss, Arguments(args, kwargs), None)
            result = _evaluate(closure)
            self._take_step(loss, Arguments(args, kwargs), Evaluated(result))
        except BaseException:
            # The scaler would not get to remove these, and would multiply its next scale by this.
            for name in SCALER_ATTRIBUTES:
                vars(self).pop(name, None)
            raise
        return result

    def observe(self, loss: Tensor | float, *, tokens: Tensor | float | None = None) -> None:
        """Adds a micro-batch's loss, as it is now, and its count of tokens to the coming step."""
        self._guard.pending.observe(loss, tokens)
        self._recorder.note_loss(loss)

    def log(self, metrics: Mapping[str, Tensor | float]) -> None:
        """Attaches scalars to the coming step. Those left at the end are written by `close`."""
        self._guard.pending.log(metrics)

    def last_step(self) -> StepRecord | None:
        """The newest record, or `None` before the first step. Waits for the device."""
        return self._guard.backend.last_step()

    def summary(self) -> dict[str, Any]:
        """Counts of steps and statistics of the finite losses. Waits for the device."""
        state = _native.GuardState(self._guard.backend.read_state())
        return {
            "steps": state.steps,
            "applied": state.applied,
            "clipped": state.clipped,
            "skipped": state.skipped,
            "dropped": self._recorder.dropped,
            "rewinds": self._recorder.divergence.rewinds,
            **summarize_losses(state.losses),
        }

    def findings(self, *, reread: bool = False) -> list[Finding]:
        """What diagnosis has found so far. Waits for the device.

        Args:
            reread: Whether to fetch samples once more, in this process: those of bad batches that
                were no longer held, and those that came non-finite from a worker, to tell a flaky
                loader from corrupt data. Random state is restored.
        """
        return self._recorder.findings(reread)

    @property
    def sync_free(self) -> bool:
        """Whether `step` runs with no wait for an accelerator. It can change between steps."""
        return self._guard.obstacle is None

    def flush(self, timeout: float | None = 10) -> bool:
        """Waits until every step so far is in the files and sinks. False if time ran out.

        Raises:
            TrainingDiverged: The run halted on the device, and `step` has not raised it yet.
        """
        return self._recorder.flush(timeout)

    def close(self, timeout: float | None = 10) -> bool:
        """Flushes, then lets go of the files and threads. A later step opens them again.

        It waits for as long as the files and sinks go on taking records, and returns false once
        none has taken one for `timeout` seconds.
        """
        return self._recorder.close(timeout)

    def __enter__(self) -> "MonitoredOptimizer":
        return self

    def __exit__(self, error_type: object, *error: object) -> None:
        self._recorder.close(DEFAULT_TIMEOUT, may_raise=error_type is None)

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's, with the monitor's history added. Waits for the device."""
        inner = self._guard.inner.as_if_never_fused(super().state_dict())
        return checkpoint.attach(inner, self._recorder.save())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a wrapper's state, or a bare optimizer's, which leaves the history as it is.

        Raises:
            ValueError: The monitor's state is corrupt or from a newer release.
        """
        text = checkpoint.text_in(state_dict)
        saved = None if isinstance(text, str) and not text else checkpoint.decode(text)
        super().load_state_dict(state_dict)
        self._reserve_checkpoint_key()
        self._recorder.load(saved)
        if saved:
            self._recorder.take_over_folder()

    def __getstate__(self) -> dict[str, Any]:
        """A copy keeps the history and `log_dir`, but not the sinks or `on_finding`."""
        guard, model = self._guard, self._guard.model
        layers = [] if model.module is None else model.running_stats.named_layers()
        return {
            "optimizer": members if len(members := members_of(self._inner)) > 1 else self._inner,
            "model": Outline(model.parameters.named_now(), layers),
            "policy": guard.policy,
            "folder": self._recorder.destinations.folder,
            "name": self._recorder.destinations.name,
            "group": portable_choice(guard.process_group, guard.ranks.group, model.module),
            "mute": self._recorder.listener.muted,
            "state": self._recorder.save(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = checkpoint.decode(state["state"])
        group = restore_choice(state["group"])
        optimizer = as_one_optimizer(state["optimizer"])
        self._guard = Guard(optimizer, state["model"], state["policy"], group)
        destinations = Destinations(state["folder"], state["name"], ())
        # Not started, so that a copy that never steps does not compete for the folder.
        self._recorder = Recorder(
            self._guard, destinations, FindingFilter(None, state.get("mute", ()))
        )
        self._recorder.load(saved)
        self._settings = Settings(state["policy"], state["folder"], mute=state.get("mute", ()))
        super().__init__(optimizer)

    @never_compiled
    def _take_step(self, loss: object, given: Arguments, closure: Evaluated | None) -> Any:
        guard = self._guard
        captured = None if loss is None else capture_loss(loss)
        if loss is None and closure and is_loss(closure.result):
            loss = closure.result
            captured = capture_loss(loss) if guard.pending.loss is None else None
        self._recorder.note_loss(loss)
        scaling = {
            name: capture_scalar(value, name)
            for name in SCALER_ATTRIBUTES
            if (value := vars(self).get(name)) is not None
        }
        guard.inner.arguments = inner_arguments(self._inner, given, loss, closure)
        try:
            verdict, returned = self._recorder.divergence.step(captured, scaling, self._recorder)
        finally:
            guard.inner.arguments = NO_ARGUMENTS  # they may hold the loss, with its graph
        if scaling and verdict.known and verdict.known.skips and scaling.get("found_inf"):
            tell_accelerate_of_overflow(vars(self).get("step"))
        return returned

    def _reserve_checkpoint_key(self) -> None:
        # torch.distributed.checkpoint unflattens only the keys that the live group has.
        for group in self.param_groups[:1]:
            group[checkpoint.KEY] = ""


def _evaluate(closure: Callable[[], Any]) -> Any:
    if not callable(closure):
        raise TypeError("closure must be callable: give a loss as step(loss=loss)")
    with torch.enable_grad():
        return closure()

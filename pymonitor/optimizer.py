"""The wrapper that users hold."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pymonitor import _native
from pymonitor.backends.decoding import summarize_losses
from pymonitor.backends.scalars import capture_loss, is_loss
from pymonitor.compat import accelerate
from pymonitor.distributed.groups import GroupChoice, portable_choice, restore_choice
from pymonitor.guard import checkpoint
from pymonitor.guard.arguments import Evaluated, is_closure, prepare_update
from pymonitor.guard.delegate import (
    SCALER_ATTRIBUTES,
    DelegatingOptimizer,
    SupportsScaling,
    read_scaling,
)
from pymonitor.guard.eligibility import as_one_optimizer, check_wrappable
from pymonitor.guard.monitor import Monitor
from pymonitor.guard.outline import Outline
from pymonitor.guard.settings import Settings
from pymonitor.guard.step import Guard
from pymonitor.model.naming import Model
from pymonitor.model.optimizer_list import members_of
from pymonitor.model.running_stats import RunningStats
from pymonitor.model.table import MeasuredModel
from pymonitor.policy import Policy
from pymonitor.records import EMPTY, Finding, Findings, StepRecord
from pymonitor.telemetry.close_timeout import DEFAULT_TIMEOUT
from pymonitor.torch_internals import delegates_hooks, is_initializing_state, never_compiled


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
        settings = Settings.from_arguments(
            policy, log_dir, name, sinks, process_group, on_finding, mute
        )
        optimizer = as_one_optimizer(optimizer)
        self._set_up(optimizer, model, settings, settings.find_folder())
        self._monitor.start()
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
        inner = self._inner
        if not inner.state and is_initializing_state(inner):
            return self._guard.inner.step(None)
        if not (closure is None or is_closure(inner, closure)):
            closure, args = None, (closure, *args)
        try:
            if closure is None:
                return self._take_step(loss, args, kwargs, None)
            result = _evaluate(closure)
            self._take_step(loss, args, kwargs, Evaluated(result))
        except BaseException:
            # The scaler would not get to remove these, and would multiply its next scale by this.
            for name in SCALER_ATTRIBUTES:
                vars(self).pop(name, None)
            raise
        return result

    def observe(self, loss: Tensor | float, *, tokens: Tensor | float | None = None) -> None:
        """Adds a micro-batch's loss, as it is now, and its count of tokens to the coming step."""
        self._guard.pending.observe(loss, tokens)
        self._monitor.observers.tell("on_loss", loss)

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
            "dropped": self._monitor.recorder.dropped,
            "rewinds": self._monitor.rewind.rewinds if self._monitor.rewind else 0,
            **summarize_losses(state.losses),
        }

    def findings(self, *, reread: bool = False) -> list[Finding]:
        """What diagnosis has found so far. Waits for the device.

        Args:
            reread: Whether to fetch samples once more, in this process: those of bad batches that
                were no longer held, and those that came non-finite from a worker, to tell a flaky
                loader from corrupt data. Random state is restored.
        """
        return self._monitor.findings(reread) or Findings()

    @property
    def sync_free(self) -> bool:
        """Whether `step` runs with no wait for an accelerator. It can change between steps."""
        return self._guard.obstacle is None

    def flush(self, timeout: float | None = 10) -> bool:
        """Waits until every step so far is in the files and sinks. False if time ran out.

        Raises:
            TrainingDiverged: The run halted on the device, and `step` has not raised it yet.
        """
        return self._monitor.recorder.flush(timeout)

    def close(self, timeout: float | None = 10) -> bool:
        """Flushes, then lets go of the files and threads. A later step opens them again.

        It waits for as long as the files and sinks go on taking records, and returns false once
        none has taken one for `timeout` seconds.
        """
        return self._monitor.close(timeout)

    def _repr_html_(self) -> str | None:
        """For notebooks: the report so far. Waits for the device."""
        return self._monitor.as_html()

    def __enter__(self) -> "MonitoredOptimizer":
        return self

    def __exit__(self, error_type: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            self._monitor.observers.tell("on_crash", error)
        self._monitor.close(DEFAULT_TIMEOUT, may_raise=error is None)

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's, with the monitor's history added. Waits for the device."""
        inner = self._guard.inner.as_if_never_fused(super().state_dict())
        self._monitor.note_save()
        return checkpoint.attach(inner, self._monitor.save())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a wrapper's state, or a bare optimizer's, which leaves the history as it is.

        Raises:
            ValueError: The monitor's state is corrupt or from a newer release.
        """
        text = checkpoint.text_in(state_dict)
        saved = None if isinstance(text, str) and not text else checkpoint.decode(text)
        super().load_state_dict(state_dict)
        self._reserve_checkpoint_key()
        self._monitor.load(saved)
        self._monitor.observers.tell("after_loading")
        if saved:
            self._monitor.take_over_folder()

    def __getstate__(self) -> dict[str, Any]:
        """A copy keeps the history and `log_dir`, but not the sinks or `on_finding`."""
        guard, model = self._guard, self._guard.model
        layers = [] if model.module is None else model.running_stats.named_layers()
        return {
            "optimizer": members if len(members := members_of(self._inner)) > 1 else self._inner,
            "model": Outline(model.parameters.named_now(), layers),
            "policy": guard.policy,
            # `pymonitor run` may have given it one that the program knows nothing of.
            "folder": self._monitor.settings.log_dir and self._monitor.folder,
            "name": self._monitor.settings.name,
            "group": portable_choice(guard.process_group, guard.ranks.group, model.module),
            "mute": self._monitor.settings.mute,
            "state": self._monitor.save(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = checkpoint.decode(state["state"])
        optimizer, group = as_one_optimizer(state["optimizer"]), restore_choice(state["group"])
        settings = Settings(
            state["policy"], state["folder"], state["name"], (), group, mute=state.get("mute", ())
        )
        # Not started, so that a copy that never steps does not compete for the folder.
        self._set_up(optimizer, state["model"], settings, state["folder"])
        self._monitor.load(saved)
        super().__init__(optimizer)

    def _set_up(
        self, optimizer: Optimizer, model: Model | None, settings: Settings, folder: Path | None
    ) -> None:
        measured = MeasuredModel(optimizer, lambda: model, RunningStats())
        # All mutable state is in these two, as Lightning's proxy keeps attribute writes to itself.
        self._guard = Guard(optimizer, measured, settings.policy, settings.process_group)
        self._monitor = Monitor(self._guard, settings, folder)

    @never_compiled
    def _take_step(
        self, loss: object, args: tuple[Any, ...], kwargs: dict[str, Any], closure: Evaluated | None
    ) -> Any:
        captured = None if loss is None else capture_loss(loss)
        if loss is None and closure and is_loss(closure.result):
            loss = closure.result
            captured = capture_loss(loss) if self._guard.pending.loss is None else None
        if loss is not None:
            self._monitor.observers.tell("on_loss", loss)
        scaling = read_scaling(self) if "found_inf" in vars(self) else EMPTY
        update = prepare_update(self._inner, args, kwargs, loss, closure)
        verdict, returned = self._monitor.step(captured, scaling, update)
        if scaling and verdict.known and verdict.known.skips and scaling.get("found_inf"):
            accelerate.tell_of_overflow(vars(self).get("step"))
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

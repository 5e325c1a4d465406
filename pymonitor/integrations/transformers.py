"""A Hugging Face `Trainer` whose optimizer is monitored."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from transformers import Trainer

from pymonitor import Finding, MonitoredOptimizer, Policy, StepRecord
from pymonitor.distributed.groups import GroupChoice
from pymonitor.integrations._shared import adopt, limit_coming_step

__all__ = ["MonitoredTrainer"]

if not (hasattr(Trainer, "_clip_grad_norm") and hasattr(Trainer, "_get_grad_norm")):
    raise ImportError(
        "pymonitor cannot get in before this Trainer's clipping. It is tested with "
        "transformers 5.17 and 5.27"
    )


class MonitoredTrainer(Trainer):  # type: ignore[misc]
    """Takes the arguments of `Trainer`, and these of `MonitoredOptimizer`.

    To monitor a subclass of `Trainer`, inherit from both, this one first.

    Attributes:
        monitor: The `MonitoredOptimizer`, once training has begun.
    """

    def __init__(
        self,
        *args: Any,
        policy: Policy = Policy(),  # noqa: B008 (frozen)
        log_dir: str | os.PathLike[str] | None = None,
        sinks: Iterable[Callable[[StepRecord], object]] = (),
        process_group: GroupChoice = None,
        on_finding: Callable[[Finding], object] | None = None,
        mute: str | Iterable[str] = (),
        **kwargs: Any,
    ) -> None:
        self.monitor: MonitoredOptimizer | None = None
        self._monitor_arguments = {
            "policy": policy,
            "log_dir": log_dir,
            "sinks": tuple(sinks),
            "process_group": process_group,
            "on_finding": on_finding,
            "mute": mute,
        }
        super().__init__(*args, **kwargs)
        if self.is_deepspeed_enabled:
            raise NotImplementedError("pymonitor cannot guard DeepSpeed, which steps by itself")

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            if self.monitor:
                self.monitor.close()

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        optimizer = super().create_optimizer(*([] if model is None else [model]))
        while isinstance(optimizer, AcceleratedOptimizer):  # from an earlier call of train()
            optimizer = optimizer.optimizer
        if self.monitor and optimizer is not self.monitor:
            self.monitor.close()
        self.optimizer = self.monitor = adopt(optimizer, self.model, **self._monitor_arguments)
        return self.optimizer

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        # Already divided for accumulation, and not yet cleared of NaN by the Trainer's filter.
        loss: Tensor = super().training_step(*args, **kwargs)
        if self.monitor:
            self.monitor.observe(loss)
        return loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        # The Trainer has just waited for the loss, so this costs no further wait.
        if "loss" in logs and self.monitor and (record := self.monitor.last_step()):
            logs["grad_norm"] = record.grad_norm
        super().log(logs, *args, **kwargs)

    def _clip_grad_norm(self, model: nn.Module) -> None:
        assert self.monitor is not None
        limit_coming_step(self.monitor, self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: object = None) -> None:
        """The Trainer's makes a pass of its own, and unscales on the way, which callbacks expect.

        Unlike `_clip_grad_norm`, this runs on every step.
        """
        self.accelerator.unscale_gradients(self.optimizer)

"""A Lightning callback that monitors the module's optimizers."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim import Optimizer

from pymonitor import Finding, MonitoredOptimizer, Policy, StepRecord
from pymonitor.backends.scalars import Scalar, capture_loss
from pymonitor.diagnosis.filter import FindingFilter
from pymonitor.distributed.groups import GroupChoice
from pymonitor.guard.settings import Settings
from pymonitor.integrations._lightning_data import DataPatch
from pymonitor.integrations._lightning_package import Callback
from pymonitor.integrations._lightning_precision import PrecisionPatch
from pymonitor.integrations._shared import adopt, observe

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

__all__ = ["MonitorCallback"]

_MAX_GRAPHS = 8  # held until their step, which is what shows the optimizer that they belong to


class MonitorCallback(Callback):  # type: ignore[misc]
    """Wraps each optimizer, with these arguments of `MonitoredOptimizer`.

    Attributes:
        monitors: The wrappers, once fitting has begun. Several are named `optimizer0` and so on.
    """

    def __init__(
        self,
        *,
        policy: Policy = Policy(),  # noqa: B008 (frozen)
        log_dir: str | os.PathLike[str] | None = None,
        sinks: Iterable[Callable[[StepRecord], object]] = (),
        process_group: GroupChoice = None,
        on_finding: Callable[[Finding], object] | None = None,
        mute: str | Iterable[str] = (),
    ) -> None:
        self.monitors: list[MonitoredOptimizer] = []
        muted = FindingFilter(on_finding, mute).muted
        self._settings = Settings(
            policy, log_dir, None, tuple(sinks), process_group, on_finding, muted
        )
        self._loss: Scalar | None = None
        self._graphs: deque[Tensor] = deque(maxlen=_MAX_GRAPHS)
        self._patch: PrecisionPatch | None = None
        self._data: DataPatch | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._data = DataPatch(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Comes after the optimizers are made, and before a checkpoint is loaded into them."""
        if "deepspeed" in type(trainer.strategy).__name__.lower():
            raise NotImplementedError("pymonitor cannot guard DeepSpeed, which steps by itself")
        several = len(trainer.optimizers) > 1
        self.monitors = [
            adopt(
                inner, pl_module, self._settings._replace(name=f"optimizer{n}" if several else None)
            )
            for n, inner in enumerate(trainer.optimizers)
        ]
        trainer.strategy.optimizers = list(self.monitors)
        scheduled = [config.scheduler.optimizer for config in trainer.lr_scheduler_configs]
        for monitor in self.monitors:
            if monitor not in scheduled and not hasattr(monitor, "optimizer"):
                # How LearningRateMonitor sees through a wrapper, to name a rate as it would have.
                vars(monitor)["optimizer"] = monitor._inner
        self._loss = None
        self._patch = PrecisionPatch(trainer.precision_plugin)
        if self._data:
            self._data.monitors = self.monitors

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if loss.numel() != 1:
            return
        self._graphs.append(loss)
        loss = loss.detach()
        if scaler := getattr(trainer.precision_plugin, "scaler", None):
            loss = loss / scaler.scale(torch.ones_like(loss))
        self._loss = capture_loss(loss) if self._loss is None else self._loss + capture_loss(loss)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        """The losses since the last step belong to whichever optimizer steps next."""
        is_abandoned = self._patch is not None and self._patch.is_step_abandoned
        if (
            self._loss is not None
            and isinstance(optimizer, MonitoredOptimizer)
            and not is_abandoned
        ):
            observe(optimizer, self._loss, self._graphs)
        self._loss = None
        self._graphs.clear()

    def on_train_batch_end(self, trainer: Trainer, *others: object, **more: object) -> None:
        if self._data:
            self._data.end_batch()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._remove_patches()
        for monitor in self.monitors:
            monitor.close()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Lightning's tuner ends a fit with this alone."""
        if stage == "fit":
            self._remove_patches()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._remove_patches()
        for monitor in self.monitors:
            monitor.__exit__(type(exception))

    def _remove_patches(self) -> None:
        for patch in (self._patch, self._data):
            if patch:
                patch.remove()
        self._patch = self._data = None
        self._graphs.clear()

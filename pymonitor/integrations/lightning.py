"""A Lightning callback that monitors the module's optimizers."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim import Optimizer

from pymonitor import Finding, MonitoredOptimizer, Policy, StepRecord
from pymonitor.backends.scalars import Scalar
from pymonitor.capture.losses import BackwardPass, LossSum, loss_of
from pymonitor.capture.proxies import Replacements
from pymonitor.compat import deepspeed, lightning
from pymonitor.distributed.groups import GroupChoice
from pymonitor.guard.settings import Settings
from pymonitor.integrations._lightning_data import DataPatch
from pymonitor.integrations._lightning_precision import PrecisionPatch
from pymonitor.integrations._shared import adopt, log_evaluations
from pymonitor.model.parameters import Parameters

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

__all__ = ["MonitorCallback"]


class MonitorCallback(*lightning.callback_classes()):  # type: ignore[misc]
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
        self._settings = Settings.from_arguments(
            policy, log_dir, None, sinks, process_group, on_finding, mute
        )
        self._losses: dict[LossSum, MonitoredOptimizer] = {}
        self._backward: tuple[BackwardPass[LossSum], Tensor] | None = None
        self._replacements = Replacements()
        self._patch: PrecisionPatch | None = None
        self._data: DataPatch | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._data = DataPatch(trainer, self._replacements)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Comes after the optimizers are made, and before a checkpoint is loaded into them."""
        if "deepspeed" in type(trainer.strategy).__name__.lower():
            raise NotImplementedError(deepspeed.REFUSAL)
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
        self._losses = {LossSum(Parameters(monitor._inner)): monitor for monitor in self.monitors}
        self._patch = PrecisionPatch(trainer.precision_plugin, self._replacements)
        if self._data:
            self._data.monitors = self.monitors

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        self._backward = BackwardPass(self._losses), loss

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._backward is None:
            return
        (backward, root), self._backward = self._backward, None
        unscaled = root.detach()
        if scaler := getattr(trainer.precision_plugin, "scaler", None):
            unscaled = unscaled / scaler.scale(torch.ones_like(unscaled))
        loss: Scalar | None = loss_of(unscaled, None)
        for owner in backward.add_to_owners(loss):
            self._losses[owner]._monitor.observers.tell("on_loss", root)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        is_abandoned = self._patch is not None and self._patch.is_step_abandoned
        for losses, monitor in self._losses.items():
            if monitor is lightning.without_proxy(optimizer):
                if losses.total is not None and not is_abandoned:
                    monitor._guard.pending.observe(losses.total, None)
                losses.end_step()

    def on_train_batch_end(self, trainer: Trainer, *others: object, **more: object) -> None:
        if self._data:
            self._data.end_batch()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for monitor in self.monitors[:1] if self._patch else ():
            log_evaluations(monitor, lightning.evaluation_metrics(trainer))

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
            monitor.__exit__(type(exception), exception, None)

    def _remove_patches(self) -> None:
        self._replacements.undo()
        if self._data:
            self._data.end_fit()
        self._patch = self._data = self._backward = None

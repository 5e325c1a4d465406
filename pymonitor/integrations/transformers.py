"""A Hugging Face `Trainer` whose optimizer is monitored."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer

from pymonitor import Finding, MonitoredOptimizer, Policy, StepRecord
from pymonitor.capture.passes import is_plain_loader, number_dataset
from pymonitor.capture.proxies import FollowedLoader, unwrap
from pymonitor.capture.track import follow_epoch, is_tracked
from pymonitor.compat import deepspeed
from pymonitor.compat.transformers import logged_scalars
from pymonitor.distributed.groups import GroupChoice
from pymonitor.guard.settings import Settings
from pymonitor.integrations._shared import adopt, log_evaluations

__all__ = ["MonitoredTrainer"]

if not all(hasattr(Trainer, name) for name in ("_clip_grad_norm", "_get_grad_norm", "_run_epoch")):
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
        self._monitored_epoch: int | None = None
        self._monitored_pass: tuple[Iterator[Any], Iterator[Any]] | None = None  # theirs, and ours
        self._monitor_settings = Settings.from_arguments(
            policy, log_dir, None, sinks, process_group, on_finding, mute
        )
        super().__init__(*args, **kwargs)
        if self.is_deepspeed_enabled:
            raise NotImplementedError(deepspeed.REFUSAL)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            result = super().train(*args, **kwargs)
        except BaseException as error:
            if self.monitor:
                self.monitor.__exit__(type(error), error, None)
            raise
        if self.monitor:
            self.monitor.close()
        return result

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        optimizer = super().create_optimizer(*([] if model is None else [model]))
        while isinstance(optimizer, AcceleratedOptimizer):  # from an earlier call of train()
            optimizer = optimizer.optimizer
        if self.monitor and optimizer is not self.monitor:
            self.monitor.close()
        self.optimizer = self.monitor = adopt(optimizer, self.model, self._monitor_settings)
        return self.optimizer

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        # Already divided for accumulation, and not yet cleared of NaN by the Trainer's filter.
        loss: Tensor = super().training_step(*args, **kwargs)
        if self.monitor:
            self.monitor.observe(loss)
        return loss

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        """Accelerate's loaders are followed from here, since resuming checks their exact type."""
        if self._monitored_epoch is not None and not is_tracked(epoch_iterator):
            if not self._monitored_pass or self._monitored_pass[0] is not epoch_iterator:
                self._monitored_pass = epoch_iterator, self._follow_epoch(epoch_iterator)
            epoch_iterator = self._monitored_pass[1]
        return super().get_batch_samples(epoch_iterator, *args, **kwargs)

    def get_resumed_dataloader(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        resumed = super().get_resumed_dataloader(unwrap(dataloader), *args, **kwargs)
        return self._follow_if_plain(resumed)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        # The Trainer has just waited for the loss, so this costs no further wait.
        if "loss" in logs and self.monitor and (record := self.monitor.last_step()):
            logs["grad_norm"] = record.grad_norm
        super().log(logs, *args, **kwargs)
        if self.monitor and self.is_in_train:
            # A subclass, such as TRL's, has added its own figures on the way there.
            for logged in self.state.log_history[-1:]:
                log_evaluations(self.monitor, logged_scalars(logged))

    def _run_epoch(
        self, model: nn.Module, epoch: int, train_dataloader: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if isinstance(train_dataloader, DataLoader):
            number_dataset(train_dataloader)  # which the loader of a resumed epoch then shares
        self._monitored_epoch = epoch
        try:
            loader = self._follow_if_plain(train_dataloader)
            return super()._run_epoch(model, epoch, loader, *args, **kwargs)
        finally:
            self._monitored_epoch = self._monitored_pass = None

    def _follow_if_plain(self, loader: Any) -> Any:
        """Its workers draw their first indices as soon as the Trainer makes its iterator."""
        return FollowedLoader(loader, self._follow_epoch) if is_plain_loader(loader) else loader

    def _follow_epoch(self, loader: Iterable[Any]) -> Iterator[Any]:
        if self.monitor is None or self._monitored_epoch is None:
            return iter(loader)
        return follow_epoch(loader, self.monitor, self._monitored_epoch)

    def _clip_grad_norm(self, model: nn.Module) -> None:
        assert self.monitor is not None
        self.monitor._guard.pending.limit_norm(self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: object = None) -> None:
        """The Trainer's makes a pass of its own, and unscales on the way, which callbacks expect.

        Unlike `_clip_grad_norm`, this runs on every step.
        """
        self.accelerator.unscale_gradients(self.optimizer)

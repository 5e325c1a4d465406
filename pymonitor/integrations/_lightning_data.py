"""Follows the training loaders under Lightning's loop, which may fetch a batch ahead."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from pymonitor import MonitoredOptimizer
from pymonitor.capture.read_ahead import Fetched, ReadAhead
from pymonitor.capture.track import hand_over, is_tracked
from pymonitor.integrations._lightning_package import (
    is_combined_loaders_module,
    is_param_in_hook_signature,
)
from pymonitor.integrations._shared import FollowedLoader, unwrap

_MAX_DEPTH = 4


class DataPatch:
    """Takes over a method of the strategy and one of the precision plugin, until `remove`.

    Attributes:
        monitors: They come later, since `configure_optimizers` may already start the loaders.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.monitors: list[MonitoredOptimizer] = []
        self._waiting: dict[int, deque[Fetched]] = {}  # for each loader
        self._epoch: int | None = None
        trainer.strategy.process_dataloader = self._process_dataloader
        # The first thing that the loop does with a batch, while that is as the loader gave it.
        trainer.precision_plugin.convert_input = self._convert_input

    def remove(self) -> None:
        vars(self._trainer.strategy).pop("process_dataloader", None)
        vars(self._trainer.precision_plugin).pop("convert_input", None)
        if (combined := self._trainer.fit_loop._combined_loader) is not None:
            combined.flattened = list(map(unwrap, combined.flattened))
        self._waiting.clear()
        for monitor in self.monitors:
            monitor._recorder.tracker.end_pass()

    def end_batch(self) -> None:
        for monitor in self.monitors if self._waiting else ():
            monitor._recorder.tracker.before_fetch()

    def _process_dataloader(self, loader: Any) -> Any:
        strategy = self._trainer.strategy
        loader = type(strategy).process_dataloader(strategy, unwrap(loader))
        if not self._trainer.training or is_tracked(loader):
            return loader
        return FollowedLoader(loader, self._begin_pass)

    def _begin_pass(self, loader: Iterable[Any]) -> Iterator[Any]:
        # A callback may go through `trainer.train_dataloader` too, and trains on none of it.
        if not is_combined_loaders_module(sys._getframe(2).f_globals.get("__name__", "")):
            return iter(loader)
        if self._trainer.current_epoch != self._epoch:
            self._epoch = self._trainer.current_epoch
            self._waiting.clear()
        waiting = self._waiting.setdefault(id(loader), deque(maxlen=2))
        step = self._trainer.lightning_module.training_step
        if is_param_in_hook_signature(step, "dataloader_iter", explicit=True):
            # The module fetches for itself, so each batch counts towards the coming step.
            return map(self._take_now, ReadAhead(loader, waiting))
        return ReadAhead(loader, waiting)

    def _convert_input(self, batch: Any) -> Any:
        if self._trainer.training and self._waiting:
            self._take(batch)
        plugin = self._trainer.precision_plugin
        return type(plugin).convert_input(plugin, batch)

    def _take_now(self, batch: Any) -> Any:
        self._take(batch)
        self.end_batch()
        return batch

    def _take(self, batch: object) -> None:
        recorders = [monitor._recorder for monitor in self.monitors]
        for count, fetched in enumerate(self._find_parts(batch, depth=0)):
            for recorder in recorders:
                recorder.tracker.begin_epoch(self._trainer.current_epoch)
            hand_over(recorders, fetched.batch, fetched.contents, fetched.wait, is_part=count > 0)

    def _find_parts(self, batch: object, depth: int) -> Iterator[Fetched]:
        """With several loaders, their batches come in the containers that held the loaders."""
        for waiting in self._waiting.values():
            for position, fetched in enumerate(waiting):
                if fetched.given is batch:
                    for _ in range(position + 1):  # those before it were never used
                        waiting.popleft()
                    yield fetched
                    return
        if depth < _MAX_DEPTH and isinstance(batch, dict | list | tuple):
            for part in batch.values() if isinstance(batch, dict) else batch:
                yield from self._find_parts(part, depth + 1)

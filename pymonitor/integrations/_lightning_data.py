"""Follows the training loaders under Lightning's loop, which may fetch a batch ahead."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from pymonitor import MonitoredOptimizer
from pymonitor.capture.passes import Ahead, Fetched, Pass
from pymonitor.capture.proxies import FollowedLoader, Replacements, unwrap
from pymonitor.capture.track import is_tracked
from pymonitor.capture.tracker import BatchTracker
from pymonitor.compat import lightning

_MAX_DEPTH = 4
_MAX_AHEAD = 2  # the batch in hand, and one that the loop may have fetched ahead


class DataPatch:
    """Takes over a method of the strategy and one of the precision plugin until they are undone.

    Attributes:
        monitors: They come later, since `configure_optimizers` may already start the loaders.
    """

    def __init__(self, trainer: Any, replacements: Replacements) -> None:
        self._trainer = trainer
        self.monitors: list[MonitoredOptimizer] = []
        self._ahead: dict[int, Ahead] = {}  # for each loader
        self._epoch: int | None = None
        replacements.set(trainer.strategy, "process_dataloader", self._process_dataloader)
        # The first thing that the loop does with a batch, while that is as the loader gave it.
        replacements.set(trainer.precision_plugin, "convert_input", self._convert_input)

    def end_fit(self) -> None:
        if (combined := lightning.training_loaders(self._trainer)) is not None:
            combined.flattened = list(map(unwrap, combined.flattened))
        self._ahead.clear()
        for tracker in self._trackers():
            tracker.end_pass()

    def end_batch(self) -> None:
        for tracker in self._trackers() if self._ahead else ():
            tracker.before_fetch()

    def _trackers(self) -> list[BatchTracker]:
        return [optimizer._monitor.plug_in("batches") for optimizer in self.monitors]

    def _process_dataloader(self, loader: Any) -> Any:
        strategy = self._trainer.strategy
        loader = type(strategy).process_dataloader(strategy, unwrap(loader))
        if not self._trainer.training or is_tracked(loader):
            return loader
        return FollowedLoader(loader, self._begin_pass)

    def _begin_pass(self, loader: Iterable[Any]) -> Iterator[Any]:
        # A callback may go through `trainer.train_dataloader` too, and trains on none of it.
        if not lightning.is_loop_iterating(sys._getframe(2)):
            return iter(loader)
        if self._trainer.current_epoch != self._epoch:
            self._epoch = self._trainer.current_epoch
            self._ahead.clear()
        followed = Pass(loader, self._ahead.setdefault(id(loader), deque(maxlen=_MAX_AHEAD)))
        if lightning.fetches_for_itself(self._trainer.lightning_module):
            return map(self._take_now, followed)  # each batch counts towards the coming step
        return followed

    def _convert_input(self, batch: Any) -> Any:
        if self._trainer.training and self._ahead:
            self._take(batch)
        plugin = self._trainer.precision_plugin
        return type(plugin).convert_input(plugin, batch)

    def _take_now(self, batch: Any) -> Any:
        self._take(batch)
        self.end_batch()
        return batch

    def _take(self, batch: object) -> None:
        trackers = self._trackers()
        for count, fetched in enumerate(self._find_parts(batch, depth=0)):
            for tracker in trackers:
                tracker.has_own_loader = True
                tracker.begin_epoch(self._trainer.current_epoch)
                tracker.add(fetched, is_shared=len(trackers) > 1, is_part=count > 0)

    def _find_parts(self, batch: object, depth: int) -> Iterator[Fetched]:
        """With several loaders, their batches come in the containers that held the loaders."""
        for ahead in self._ahead.values():
            for position, (given, fetched) in enumerate(ahead):
                if given is batch:
                    for _ in range(position + 1):  # those before it were never used
                        ahead.popleft()
                    yield fetched
                    return
        if depth < _MAX_DEPTH and isinstance(batch, dict | list | tuple):
            for part in batch.values() if isinstance(batch, dict) else batch:
                yield from self._find_parts(part, depth + 1)

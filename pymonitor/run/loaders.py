"""Follows every pass over a DataLoader, and tells which one the training steps on."""

import itertools
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sized
from typing import Any, NamedTuple

import torch
import wrapt
from torch.utils.data import DataLoader

from pymonitor.capture.batches import ORDINARY_BYTES, Batch
from pymonitor.capture.contents import Contents
from pymonitor.capture.sampling import Pass
from pymonitor.capture.tracker import MAX_ARRAYS, MAX_BYTES

_MAX_BATCHES = 1024
_TRAINERS = ("accelerate.", "lightning.", "pytorch_lightning.")
_clock = itertools.count(1)


class Fetched(NamedTuple):
    number: int
    epoch: int  # a number for its pass
    batch: Batch
    contents: Contents
    wait: float


def unknown_batch(number: int = 0, epoch: int = 0, wait: float = 0.0) -> Fetched:
    """It stands for data that was not seen, so that no finding calls the inputs clean."""
    contents = Contents(object())
    return Fetched(number, epoch, Batch(contents), contents, wait)


def trim(batches: list[Fetched], keeps_only_the_last: bool = False) -> None:
    """Lets go of the earlier contents, as far as they are too many to hold."""
    del batches[:-_MAX_BATCHES]
    size = arrays = 0
    for index in reversed(range(len(batches))):
        number, epoch, _, contents, wait = batches[index]
        size, arrays = size + contents.bytes, arrays + len(contents.arrays)
        if index < len(batches) - 1 and (
            keeps_only_the_last or size > MAX_BYTES or arrays > MAX_ARRAYS
        ):
            if not contents.arrays:
                break
            batches[index] = unknown_batch(number, epoch, wait)


class Epoch:
    """What is known of one pass. It does not keep the pass, and so its workers, alive."""

    def __init__(self, loader: object, lead: int) -> None:
        self.loader, self.began = id(loader), next(_clock)
        self.lead = lead  # how many batches its consumer fetches before it needs them
        self.ahead: deque[Fetched] = deque()
        self.waiting: list[Fetched] = []  # given to the program since the last backward pass
        self.is_exhausted = self.is_dropped = False
        self.times_chosen = 0


class Loaders:
    """One thread's."""

    def __init__(self) -> None:
        self.current: list[Fetched] = []  # the batches of the latest backward pass
        self.is_ambiguous = self.has_optimizers = False
        self._fetching: dict[int, Epoch] = {}  # by loader
        self._chosen: Epoch | None = None
        self._has_had_backward = self._had_rivals = False

    @property
    def may_reuse(self) -> bool:
        """Whether a further step is on the same batch. A single batch may have been a preview."""
        epoch = self._chosen
        return epoch is not None and epoch.times_chosen > 1 and not epoch.is_dropped

    def unused(self) -> list[Fetched]:
        """What the training loader has given since the last backward pass."""
        known = self._fetching.get(self._chosen.loader) if self._chosen else None
        if self._chosen is None and len(self._fetching) == 1:
            (known,) = self._fetching.values()
        return known.waiting if known and (known.times_chosen or not known.is_exhausted) else []

    def choose(self) -> None:
        """Call it at each backward pass."""
        self._has_had_backward = True
        if not self._fetching:
            return
        epochs, self._fetching = list(self._fetching.values()), {}
        # A pass that ran to its end with no backward pass was a validation.
        rivals = [e for e in epochs if e.times_chosen or not e.is_exhausted]
        rivals = rivals or [epoch for epoch in epochs if epoch.lead]
        if rivals:
            chosen = self._choose_among(rivals)
            self.is_ambiguous, self._had_rivals = chosen is None, len(rivals) > 1
            self.current = chosen.waiting if chosen else []
            if chosen:
                self._chosen = chosen
                chosen.times_chosen += 1
        for epoch in epochs:
            epoch.waiting = []

    def before_fetch(self, epoch: Epoch) -> None:
        """The loader is about to run, and may free or refill what it gave last."""
        is_chosen = epoch is self._chosen
        for fetched in epoch.ahead or epoch.waiting[-1:] or (self.current[-1:] * is_chosen):
            if fetched.contents.arrays:
                fetched.contents.give_back_borrowed(ORDINARY_BYTES)
        if is_chosen:
            self.current = []

    def after_fetch(self, epoch: Epoch, fetched: Fetched | None) -> None:
        """`None` is the end of the pass."""
        epoch.is_exhausted = fetched is None
        if fetched:
            epoch.ahead.append(fetched)
        if len(epoch.ahead) > (epoch.lead if fetched else 0):
            given = epoch.ahead.popleft()
            if torch.is_grad_enabled():
                epoch.waiting.append(given)
                self._fetching[epoch.loader] = epoch
                if len(epoch.waiting) > 1:
                    trim(epoch.waiting, keeps_only_the_last=not self._may_train(epoch))
        is_over = epoch.is_exhausted and not (epoch.lead or epoch.times_chosen)
        if is_over and self._fetching.get(epoch.loader) is epoch:
            del self._fetching[epoch.loader]

    def _may_train(self, epoch: Epoch) -> bool:
        if self._chosen is None:
            return self.has_optimizers and not self._has_had_backward
        return self._chosen.loader == epoch.loader

    def _choose_among(self, rivals: list[Epoch]) -> Epoch | None:
        if len(rivals) == 1:
            return rivals[0]
        if self._had_rivals:  # twice in a row, so it was no passing look at other data
            return None
        if self._chosen and (known := list(filter(self._may_train, rivals))):
            return known[0]
        last_fetches = {epoch: epoch.waiting[-1].number for epoch in rivals}
        latest = max(rivals, key=last_fetches.__getitem__)
        is_alone = sum(number > latest.began for number in last_fetches.values()) == 1
        return latest if is_alone else None


class FollowedIterator(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Programs ask a loader's iterator for its type, its length and its private attributes."""

    def __init__(self, iterator: Any, fetch: Callable[[], Any]) -> None:
        super().__init__(iterator)
        self._self_fetch = fetch

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self._self_fetch()


class FollowedPass:
    def __init__(self, loader: DataLoader[Any], begin: Callable[[], Pass]) -> None:
        self._epoch = Epoch(loader, _lead_of_consumer(loader))
        began = time.perf_counter()
        self._pass = begin()
        self._start_up = time.perf_counter() - began

    def __del__(self) -> None:
        self._epoch.is_dropped = True

    @property
    def iterator(self) -> Iterator[Any]:
        return self._pass.iterator

    def fetch(self, loaders: Loaders, attempt: Callable[..., Any]) -> Any:
        """`attempt` calls a function of ours, and keeps its failure from the program."""
        epoch = self._epoch
        attempt(loaders.before_fetch, epoch)
        began = time.perf_counter()
        try:
            given = next(self._pass)
        except StopIteration:
            attempt(loaders.after_fetch, epoch, None)
            raise
        wait, self._start_up = time.perf_counter() - began + self._start_up, 0
        attempt(self._describe, loaders, given, wait)
        return given

    def _describe(self, loaders: Loaders, given: object, wait: float) -> None:
        epoch, (batch, contents) = self._epoch, self._pass.describe(given)
        loaders.after_fetch(epoch, Fetched(next(_clock), epoch.began, batch, contents, wait))


def _lead_of_consumer(loader: DataLoader[Any]) -> int:
    """To know which batch is the last, Accelerate runs a loader one batch ahead, and so does
    Lightning if the loader has no length."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    consumers = (
        frame.f_locals.get("self")
        for frame in frames
        if frame.f_code.co_name == "__iter__"
        and str(frame.f_globals.get("__name__")).startswith(_TRAINERS)
    )
    for consumer in consumers:
        kind = type(consumer).__name__
        if kind in ("DataLoaderShard", "DataLoaderDispatcher"):
            return 1
        if kind == "_PrefetchDataFetcher" and not isinstance(loader.dataset, Sized):
            return int(consumer.prefetch_batches)  # type: ignore[union-attr]
    return 0

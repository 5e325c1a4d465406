"""Follows a loader underneath a trainer that fetches each batch before it is needed.

Down there a batch is still on the host, where it can be read with no wait for a device.
"""

import inspect
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pymonitor.capture.batches import ORDINARY_BYTES, Batch
from pymonitor.capture.contents import Contents
from pymonitor.capture.sampling import Pass, describe_unknown, read_contents

_ACCELERATE = "accelerate.data_loader"


class Fetched(NamedTuple):
    given: object
    batch: Batch
    contents: Contents
    wait: float


class ReadAhead(Iterator[Any]):
    """A pass that leaves what it knows of each batch in `waiting`, until the batch's turn comes."""

    def __init__(self, loader: Iterable[Any], waiting: deque[Fetched], skipped: int = 0) -> None:
        began = time.perf_counter()
        self._pass, self._waiting, self._to_skip = Pass(loader), waiting, skipped
        self._start_up = time.perf_counter() - began

    def __next__(self) -> Any:
        try:
            for earlier in self._waiting:
                earlier.contents.give_back_borrowed(ORDINARY_BYTES)
        except Exception:  # such as no memory
            self._waiting.clear()
            self._pass.lose_track()
        began = time.perf_counter()
        given = next(self._pass)
        wait, self._start_up = time.perf_counter() - began + self._start_up, 0
        batch, contents = self._pass.describe(given)
        for earlier in self._waiting:
            earlier.contents.overwritten.update(contents.addresses)
        if self._to_skip:
            self._to_skip -= 1
        else:
            self._waiting.append(Fetched(given, batch, contents, wait))
        return given

    def __reduce__(self) -> tuple[Any, ...]:
        """A DataLoader's iterator cannot be copied, so a trainer's copy has `None` in its place."""
        return type(None), ()


class PreparedPass(Iterator[Any]):
    """A pass over a loader that Accelerate has prepared, which runs a plain one a batch ahead."""

    def __init__(self, iterator: Iterator[Any], loader: Any) -> None:
        self._iterator, self._unstarted = iterator, loader
        self._waiting: deque[Fetched] = deque(maxlen=2)
        # Otherwise the first rank fetches for all, and hands each a slice.
        self._is_paired = not hasattr(loader, "slice_fn") or loader.state.num_processes == 1

    def __next__(self) -> Any:
        loader, self._unstarted = self._unstarted, None
        try:
            if loader is None:
                return next(self._iterator)
            base, waiting, skipped = loader.base_dataloader, self._waiting, loader.skip_batches
            # It asks for the iterator by this name, once it has set the epoch and the seeds.
            vars(base)["__iter__"] = lambda: ReadAhead(base, waiting, skipped)
            try:
                return next(self._iterator)
            finally:
                del vars(base)["__iter__"]
        except BaseException:
            self.lose_track()
            raise

    def describe(self, given: object) -> tuple[Batch, Contents]:
        fetched = self._waiting.popleft() if self._waiting else None
        if fetched and self._is_paired:
            return fetched.batch, fetched.contents
        batch = describe_unknown(contents := read_contents(given))
        batch.order = fetched and fetched.batch.order
        return batch, contents

    def lose_track(self) -> None:
        self._is_paired = False


def begin_pass(loader: Iterable[Any]) -> Pass | PreparedPass:
    """`loader` may also be an iterator that a trainer has made and not yet used."""
    if getattr(getattr(type(loader), "__iter__", None), "__module__", "") == _ACCELERATE:
        loader = iter(loader)
    if inspect.isgenerator(loader) and inspect.getgeneratorstate(loader) == inspect.GEN_CREATED:
        owner = inspect.getgeneratorlocals(loader).get("self")
        is_theirs = loader.gi_frame.f_globals.get("__name__") == _ACCELERATE  # type: ignore[union-attr]
        if is_theirs and type(owner).__name__ in ("DataLoaderShard", "DataLoaderDispatcher"):
            return PreparedPass(loader, owner)
    return Pass(loader)

"""Follows a loader, for the progress bar and for evidence about batches."""

import copy
import functools
import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Any, Generic, Protocol, TypeVar

from torch.optim import Optimizer
from tqdm import tqdm

from pymonitor.telemetry.destinations import Destinations
from pymonitor.telemetry.tally import Tally
from pymonitor.tracking.batches import Contents
from pymonitor.tracking.sampling import Pass
from pymonitor.tracking.tracker import BatchTracker

_Batch = TypeVar("_Batch")
_LOGGERS = logging.getLogger("pymonitor"), logging.getLogger("pymonitor.findings")


class _Recorder(Protocol):
    """The part of a `MonitoredOptimizer` that follows a loader."""

    tracker: BatchTracker
    destinations: Destinations
    tally: Tally
    job_rank: int

    def is_device_busy(self) -> bool: ...
    def catch_up(self) -> None: ...


def track(
    loader: Iterable[_Batch],
    *optimizers: Optimizer,
    progress: bool = True,
    save_incidents: bool = False,
) -> "_Tracked[_Batch]":
    """The loader's batches, unchanged. One pass is one epoch.

    Args:
        loader: Any iterable. A map-style `DataLoader` also tells which samples are in a batch.
        optimizers: The `MonitoredOptimizer`s that step on these batches.
        progress: Whether to show a progress bar, on the first rank.
        save_incidents: Whether to save the first few bad batches under `log_dir`, for `replay`.
    """
    if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
        raise TypeError(f"loader must be iterable, not {type(loader).__name__}")
    recorders = list(dict.fromkeys(map(_recorder_of, optimizers)))
    if save_incidents and not any(recorder.destinations.folder for recorder in recorders):
        raise ValueError("save_incidents=True needs an optimizer with a log_dir to save them in")
    kind = _SizedTracked if _length_of(loader) is not None else _Tracked
    return kind(loader, recorders, progress, save_incidents)


class _Tracked(Generic[_Batch]):
    def __init__(
        self, loader: Iterable[_Batch], recorders: list[_Recorder], progress: bool, saves: bool
    ) -> None:
        self._loader, self._recorders = loader, recorders
        self._progress, self._saves_incidents = progress, saves
        self._own_pass: Iterator[_Batch] | None = None

    def __iter__(self) -> Iterator[_Batch]:
        return _Epoch(self._loader, self._recorders, self._progress, self._saves_incidents)

    def __next__(self) -> _Batch:
        if self._own_pass is None:
            self._own_pass = iter(self)
        return next(self._own_pass)

    def __getattr__(self, name: str) -> Any:
        # Such as `dataset` and `sampler`.
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)


class _SizedTracked(_Tracked[_Batch]):
    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]


class _Epoch(Iterator[_Batch]):
    """Not a generator, so that a program can catch the loader's error and go on."""

    _bar: Any = None
    _is_open = False
    _uncounted = 0  # batches that are done, and not yet on the bar

    def __init__(
        self, loader: Iterable[_Batch], recorders: list[_Recorder], progress: bool, saves: bool
    ) -> None:
        began = time.perf_counter()
        self._pass = Pass(loader)
        self._start_up = time.perf_counter() - began
        self._recorders, self._saves_incidents = recorders, saves
        self._total = _length_of(loader)
        self._shows_bar = progress and all(r.job_rank == 0 for r in recorders)
        self._next_refresh = 0.0

    def __next__(self) -> _Batch:
        self._uncounted += self._is_open
        began = time.perf_counter()
        try:
            batch: _Batch = next(self._pass.iterator)
        except StopIteration:
            if self._bar is not None:
                for recorder in self._recorders:
                    recorder.catch_up()
            self._close()
            raise
        except BaseException:
            self._pass.lose_track()
            raise
        now = time.perf_counter()
        wait = now - began
        if not self._is_open:
            wait += self._start_up
            self._open()
        contents = Contents(batch)
        described, shapes = self._pass.describe(contents), contents.shapes
        for index, recorder in enumerate(self._recorders):
            # While the device has work queued, waiting for data costs nothing.
            cost = 0.0 if recorder.is_device_busy() else wait
            recorder.tracker.add(copy.copy(described) if index else described, shapes, cost)
        if self._bar is not None and now > self._next_refresh:
            self._next_refresh = now + 0.1
            self._show_figures()
        return batch

    def __del__(self) -> None:
        self._close()

    def _open(self) -> None:
        self._is_open = True
        for recorder in self._recorders:
            recorder.tracker.epochs += 1
            recorder.tracker.saves_incidents = self._saves_incidents
        if self._shows_bar:
            self._bar = tqdm(
                desc=f"epoch {self._recorders[0].tracker.epochs - 1}" if self._recorders else None,
                total=self._total,
                unit="batch",
                miniters=1,
                dynamic_ncols=True,
                # A log file keeps every redraw.
                mininterval=0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 10,
            )
            self._clearer = functools.partial(_clear_line, self._bar)
            for logger in _LOGGERS:
                logger.addFilter(self._clearer)

    def _close(self) -> None:
        if self._is_open:
            self._is_open = False
            for recorder in self._recorders:
                recorder.tracker.end_pass()
        if self._bar is not None:
            for logger in _LOGGERS:
                logger.removeFilter(self._clearer)
            self._show_figures()
            self._bar.close()
            self._bar = None

    def _show_figures(self) -> None:
        figures = (f"{r.destinations.name or ''} {r.tally}".strip() for r in self._recorders)
        self._bar.set_postfix_str("; ".join(figures), refresh=False)
        self._bar.update(self._uncounted)
        self._uncounted = 0


def _clear_line(bar: Any, record: logging.LogRecord) -> bool:
    """So that a warning does not run on from the bar. With no lock, which a step could wait on."""
    bar.clear(nolock=True)
    return True


def _recorder_of(optimizer: Any) -> _Recorder:
    # Accelerate hands back a wrapper of its own.
    for candidate in (optimizer, getattr(optimizer, "optimizer", None)):
        recorder: Any = getattr(candidate, "_recorder", None)
        if isinstance(getattr(recorder, "tracker", None), BatchTracker):
            return recorder  # type: ignore[no-any-return]
    raise TypeError(f"track() takes MonitoredOptimizers, not {type(optimizer).__name__}")


def _length_of(loader: object) -> int | None:
    try:
        return len(loader) if isinstance(loader, Sized) else None
    except (TypeError, NotImplementedError):  # a DataLoader over a stream
        return None

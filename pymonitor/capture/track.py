"""Follows a loader, for the progress bar and for evidence about batches."""

import contextlib
import copy
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from torch.optim import Optimizer

from pymonitor.capture.batches import Batch, Tracer
from pymonitor.capture.contents import Contents
from pymonitor.capture.read_ahead import begin_pass
from pymonitor.capture.tracker import BatchTracker
from pymonitor.messages import say
from pymonitor.outputs.progress_bar import ProgressBar
from pymonitor.outputs.progress_stats import ProgressStats
from pymonitor.telemetry.destinations import Destinations

_Batch = TypeVar("_Batch")


class _Recorder(Protocol):
    """The part of a `MonitoredOptimizer` that follows a loader."""

    tracker: BatchTracker
    destinations: Destinations
    tally: ProgressStats

    @property
    def job_rank(self) -> int: ...
    def is_device_busy(self) -> bool: ...
    def catch_up(self) -> None: ...
    def new_tracer(self, sharing: list[Any]) -> Tracer: ...


class _Options(NamedTuple):
    shows_bar: bool
    saves_incidents: bool
    traces: bool
    trainers_epoch: int | None = None


def track(
    loader: Iterable[_Batch],
    *optimizers: Optimizer,
    progress: bool = True,
    save_incidents: bool = False,
    trace: bool = False,
) -> "_Tracked[_Batch]":
    """The loader's batches, unchanged. One pass is one epoch.

    Args:
        loader: Any iterable. A map-style `DataLoader` also tells which samples are in a batch.
        optimizers: The `MonitoredOptimizer`s that step on these batches.
        progress: Whether to show a progress bar, on the first rank.
        save_incidents: Whether to save the first few bad batches under `log_dir`, for `replay`.
        trace: Whether to run each step under `trace_nonfinite`, so that a `nonfinite` finding names
            the line. It is slower, and waits for the device once a step.
    """
    if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
        raise TypeError(f"loader must be iterable, not {type(loader).__name__}")
    recorders = list(dict.fromkeys(map(_recorder_of, optimizers)))
    if save_incidents and not any(recorder.destinations.folder for recorder in recorders):
        raise ValueError("save_incidents=True needs an optimizer with a log_dir to save them in")
    if trace and not recorders:
        raise ValueError("trace=True needs an optimizer, whose findings then hold the trace")
    kind = _SizedTracked if isinstance(loader, Sized) else _Tracked
    return kind(loader, recorders, _Options(progress, save_incidents, trace))


def follow_epoch(loader: Iterable[_Batch], optimizer: Optimizer, epoch: int) -> Iterator[_Batch]:
    """One pass for a trainer that steps on all that it fetches, and has a bar of its own."""
    return _Epoch(loader, [_recorder_of(optimizer)], _Options(False, False, False, epoch))


def is_tracked(loader: object) -> bool:
    """Whether a loader, or an iterator over one, is already being followed."""
    return isinstance(loader, _Tracked | _Epoch)


def hand_over(
    recorders: Iterable[_Recorder],
    batch: Batch,
    contents: Contents,
    wait: float,
    is_part: bool = False,
) -> None:
    for index, recorder in enumerate(recorders):
        # While the device has work queued, waiting for data costs nothing.
        cost = 0.0 if recorder.is_device_busy() else wait
        recorder.tracker.add(copy.copy(batch) if index else batch, contents, cost, is_part)


class _Tracked(Generic[_Batch]):
    def __init__(
        self, loader: Iterable[_Batch], recorders: list[_Recorder], options: _Options
    ) -> None:
        self._loader, self._recorders = loader, recorders
        self._options = options
        self._own_pass: Iterator[_Batch] | None = None

    def __iter__(self) -> Iterator[_Batch]:
        return _Epoch(self._loader, self._recorders, self._options)

    def __next__(self) -> _Batch:
        if self._own_pass is None:
            self._own_pass = iter(self)
        return next(self._own_pass)

    def __getattr__(self, name: str) -> Any:
        # Such as `dataset` and `sampler`.
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or not hasattr(self._loader, name):
            super().__setattr__(name, value)
        else:
            setattr(self._loader, name, value)


class _SizedTracked(_Tracked[_Batch]):
    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]


class _Epoch(Iterator[_Batch]):
    """Not a generator, so that a program can catch the loader's error and go on."""

    _bar: ProgressBar | None = None
    _tracer: Tracer | None = None
    _is_open = _has_failed = False

    def __init__(
        self, loader: Iterable[_Batch], recorders: list[_Recorder], options: _Options
    ) -> None:
        began = time.perf_counter()
        self._pass = begin_pass(loader)
        self._start_up = time.perf_counter() - began
        self._loader, self._recorders = loader, recorders
        self._options = options
        self._batches_done, self._next_refresh = 0, 0.0

    def __next__(self) -> _Batch:
        self._batches_done += self._is_open
        try:
            for recorder in self._recorders:
                recorder.tracker.before_fetch()
            if self._tracer:
                self._tracer.stop()  # the loader is no part of the trace
        except Exception as error:
            self._give_up(error)
        began = time.perf_counter()
        try:
            batch: _Batch = next(self._pass)
        except StopIteration:
            self._close(is_complete=True)
            raise
        try:
            self._follow(batch, time.perf_counter() - began)
        except Exception as error:
            self._give_up(error)
        return batch

    def __del__(self) -> None:
        self._close(is_complete=False)

    def _follow(self, batch: object, wait: float) -> None:
        if not self._is_open:
            wait += self._start_up
            self._open()
        hand_over(self._recorders, *self._pass.describe(batch), wait)
        if self._bar and (now := time.perf_counter()) > self._next_refresh:
            self._next_refresh = now + 0.1
            self._bar.show(self._batches_done, self._figures())
        if self._tracer:
            self._tracer.start()

    def _open(self) -> None:
        self._is_open = True
        if self._options.traces:
            self._tracer = self._recorders[0].new_tracer(self._recorders)
        for recorder in self._recorders:
            recorder.tracker.begin_epoch(self._options.trainers_epoch)
            recorder.tracker.saves_incidents = self._options.saves_incidents
            recorder.tracker.tracer = self._tracer
        if self._options.shows_bar and all(recorder.job_rank == 0 for recorder in self._recorders):
            tracker = self._recorders[0].tracker if self._recorders else None
            title = f"epoch {tracker.epochs - 1}" if tracker else None
            self._bar = ProgressBar(
                self._loader, title, tracker.last_pass_length if tracker else None
            )

    def _close(self, is_complete: bool) -> None:
        if not self._is_open:
            return
        self._is_open, bar, self._bar = False, self._bar, None
        try:
            if self._tracer:
                self._tracer.stop()
            for recorder in self._recorders:
                recorder.tracker.end_pass()
                if is_complete:
                    recorder.tracker.last_pass_length = self._batches_done
                if bar and is_complete:
                    recorder.catch_up()
            if bar:
                with contextlib.closing(bar):
                    bar.show(self._batches_done, self._figures())
        except Exception as error:
            self._give_up(error)

    def _figures(self) -> str:
        return "; ".join(f"{r.destinations.name or ''} {r.tally}".strip() for r in self._recorders)

    def _give_up(self, error: Exception) -> None:
        self._pass.lose_track()
        if not self._has_failed:
            self._has_failed = True
            say(f"pymonitor could not follow the loader ({error!r}). Training goes on.")


def _recorder_of(optimizer: Any) -> _Recorder:
    # Accelerate hands back a wrapper of its own.
    for candidate in (optimizer, getattr(optimizer, "optimizer", None)):
        recorder: Any = getattr(candidate, "_recorder", None)
        if isinstance(getattr(recorder, "tracker", None), BatchTracker):
            return recorder  # type: ignore[no-any-return]
    raise TypeError(f"track() takes MonitoredOptimizers, not {type(optimizer).__name__}")

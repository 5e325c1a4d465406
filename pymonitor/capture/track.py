"""Follows a loader, for the progress bar and for evidence about batches."""

import contextlib
import copy
import importlib
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Any, Generic, NamedTuple, TypeVar

from torch.optim import Optimizer

from pymonitor.capture.batches import StepTracer
from pymonitor.capture.lengths import length_of
from pymonitor.capture.passes import begin_pass
from pymonitor.capture.proxies import FollowedIterator, reduce_to
from pymonitor.capture.tracker import BatchTracker
from pymonitor.compat import accelerate
from pymonitor.distributed.collectives import job_rank
from pymonitor.guard.monitor import Monitor
from pymonitor.optimizer import MonitoredOptimizer
from pymonitor.outputs.progress_bar import ProgressBar

_Batch = TypeVar("_Batch")
_SECONDS_BETWEEN_REFRESHES = 0.1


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
    monitors = list(dict.fromkeys(map(_monitor_of, optimizers)))
    if save_incidents and not any(monitor.folder for monitor in monitors):
        raise ValueError("save_incidents=True needs an optimizer with a log_dir to save them in")
    if trace and not monitors:
        raise ValueError("trace=True needs an optimizer, whose findings then hold the trace")
    for monitor in monitors if save_incidents else ():
        monitor.add_output("diagnosis")  # which saves them, even if all its findings are muted
    kind = _SizedTracked if isinstance(loader, Sized) else _Tracked
    return kind(loader, monitors, _Options(progress, save_incidents, trace))


def follow_epoch(loader: Iterable[_Batch], optimizer: Optimizer, epoch: int) -> Iterator[_Batch]:
    """One pass for a trainer that steps on all that it fetches, and has a bar of its own."""
    return iter(_Tracked(loader, [_monitor_of(optimizer)], _Options(False, False, False, epoch)))


def is_tracked(loader: object) -> bool:
    """Whether a loader, or an iterator over one, is already being followed."""
    return isinstance(loader, _Tracked) or issubclass(type(loader), _TrackedIterator)


class _Tracked(Generic[_Batch]):
    """It does not pass for its loader, which a trainer would then build again without us."""

    def __init__(
        self, loader: Iterable[_Batch], monitors: list[Monitor], options: _Options
    ) -> None:
        self._loader, self._monitors, self._options = loader, monitors, options
        self._own_pass: Iterator[_Batch] | None = None

    def __iter__(self) -> Iterator[_Batch]:
        epoch = _Epoch(self._loader, self._monitors, self._options)
        iterator: Iterator[_Batch] = _TrackedIterator(epoch.iterator, epoch.fetch)
        return iterator

    def __copy__(self) -> "_Tracked[_Batch]":
        return type(self)(copy.copy(self._loader), self._monitors, self._options)

    def __reduce__(self) -> tuple[Any, ...]:
        """A deep copy or a pickle is the loader's, since it has none of these optimizers."""
        return reduce_to(self._loader)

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


class _TrackedIterator(FollowedIterator):
    """Not a generator, so that a program can catch the loader's error and go on."""

    __slots__ = ()


class _Epoch:
    _bar: ProgressBar | None = None
    _tracer: StepTracer | None = None
    _is_open = False

    def __init__(self, loader: Iterable[Any], monitors: list[Monitor], options: _Options) -> None:
        self._pass = begin_pass(loader)
        self.iterator = self._pass.iterator
        self._loader, self._monitors, self._options = loader, monitors, options
        self._trackers: list[BatchTracker] = [monitor.plug_in("batches") for monitor in monitors]
        self._batches_done, self._next_refresh = 0, 0.0

    def __del__(self) -> None:
        self._close(is_complete=False)

    def fetch(self) -> Any:
        self._batches_done += self._is_open
        try:
            for tracker in self._trackers:
                tracker.before_fetch()
            if self._tracer:
                self._tracer.stop()  # the loader is no part of the trace
        except Exception as error:
            self._pass.give_up(error)
        try:
            given = next(self._pass)
        except StopIteration:
            self._close(is_complete=True)
            raise
        try:
            _, fetched = self._pass.ahead.popleft()
            if not self._is_open:
                self._open()
            for tracker in self._trackers:
                tracker.add(fetched, is_shared=len(self._trackers) > 1)
            if self._bar and (now := time.perf_counter()) > self._next_refresh:
                self._next_refresh = now + _SECONDS_BETWEEN_REFRESHES
                self._bar.show(self._batches_done, self._figures())
            if self._tracer:
                self._tracer.start()
        except Exception as error:
            self._pass.give_up(error)
        return given

    def _open(self) -> None:
        self._is_open, guards = True, [monitor.guard for monitor in self._monitors]
        if self._options.traces:
            # One for all the optimizers, since one's loss may come from another's model.
            models = [guard.model.module for guard in guards if guard.model.module is not None]
            self._tracer = importlib.import_module("pymonitor.tracing.trace").Tracer(models)
        for tracker in self._trackers:
            tracker.begin_epoch(self._options.trainers_epoch)
            tracker.saves_incidents = self._options.saves_incidents
            tracker.tracer, tracker.has_own_loader = self._tracer, True
        if self._options.shows_bar and all(job_rank(guard.optimizer) == 0 for guard in guards):
            first = next(iter(self._trackers), None)
            title = f"epoch {first.epochs - 1}" if first else None
            total = length_of(self._loader, may_ask_dataset=True)
            self._bar = ProgressBar(title, total or (first.last_pass_length if first else None))

    def _close(self, is_complete: bool) -> None:
        if not self._is_open:
            return
        self._is_open, bar, self._bar = False, self._bar, None
        try:
            if self._tracer:
                self._tracer.stop()
            for monitor, tracker in zip(self._monitors, self._trackers, strict=True):
                tracker.end_pass()
                if is_complete:
                    tracker.last_pass_length = self._batches_done
                if bar and is_complete:
                    monitor.recorder.update_stats()
            if bar:
                with contextlib.closing(bar):
                    bar.show(self._batches_done, self._figures())
        except Exception as error:
            self._pass.give_up(error)

    def _figures(self) -> str:
        named = (f"{m.settings.name or ''} {m.recorder.stats}".strip() for m in self._monitors)
        return "; ".join(named)


def _monitor_of(optimizer: object) -> Monitor:
    for candidate in (optimizer, accelerate.optimizer_inside(optimizer)):
        if isinstance(candidate, MonitoredOptimizer):
            return candidate._monitor
    raise TypeError(f"track() takes MonitoredOptimizers, not {type(optimizer).__name__}")

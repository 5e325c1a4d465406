"""The program's optimizers that are followed, and what each of its threads is doing."""

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torch.optim import Optimizer

from pymonitor import torch_internals
from pymonitor.checks import timing
from pymonitor.compat import accelerate, hook_tables
from pymonitor.errors import raise_if_programs
from pymonitor.optimizer import MonitoredOptimizer
from pymonitor.run.followed import FollowedOptimizer
from pymonitor.run.loaders import Loaders
from pymonitor.run.messages import Messages
from pymonitor.run.options import Options
from pymonitor.run.pending import PendingStep
from pymonitor.run.runs import Runs
from pymonitor.run.unfinished import UnfinishedStep
from pymonitor.run.watched import ProgramsCall, WatchedOptimizer

_Original = Callable[..., Any]
_Item = TypeVar("_Item")


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.loaders = Loaders()
        self.is_inside = False  # a step, a backward pass or a loader

    @property
    def is_nested(self) -> bool:
        """Such calls are let be. A GPU's backward pass makes them on a thread of autograd's."""
        return self.is_inside or torch_internals.is_in_backward()

    def call(self, is_inside: bool, function: _Original, /, *args: Any, **kwargs: Any) -> Any:
        was_inside = self.is_inside
        try:
            self.is_inside = is_inside
            return function(*args, **kwargs)
        finally:
            self.is_inside = was_inside


class Optimizers:
    def __init__(self, options: Options, messages: Messages) -> None:
        self._say = messages.say
        # By the optimizer's id. See Note [Weak optimizer].
        self.followed = weakref.WeakValueDictionary[int, FollowedOptimizer]()
        self.watched = weakref.WeakValueDictionary[int, WatchedOptimizer]()
        self.runs = Runs(options, messages, lambda: len(self.active()))
        self.thread = ThreadState()
        # Of optimizers that have been freed since the latest step, as when `main` has returned.
        self._unfinished: list[UnfinishedStep] = []
        self._unfinished_since = 0
        self.has_seen_step = self.is_closed = False

    def take_step(self, watched: WatchedOptimizer, call: ProgramsCall | None, **how: bool) -> bool:
        thread, self.has_seen_step = self.thread, True
        self._unfinished.clear()
        return thread.call(True, watched.step, call, thread.loaders, **how)  # type: ignore[no-any-return]

    def release(self) -> None:
        """After `close`, for a program that goes on without us."""
        for watched in alive(self.watched):
            self.attempt(watched.release)
        for followed in alive(self.followed):
            self.attempt(followed.detach)
            if isinstance(wrapper := followed.reference(), MonitoredOptimizer):
                vars(wrapper._monitor).pop("step", None)
        self.attempt(self.runs.release)
        self._unfinished, self.thread.loaders = [], Loaders()
        timing.expect_no_steps()

    def follow(
        self, optimizer: Optimizer, own: Any, pending: PendingStep | None = None
    ) -> FollowedOptimizer:
        thread = self.thread
        followed = FollowedOptimizer(
            own, weakref.ref(optimizer), self.runs, lambda: thread.loaders, self._note_drop, pending
        )
        self.followed[id(optimizer)] = followed
        return followed

    def watch(self, optimizer: Optimizer) -> WatchedOptimizer:
        watched = WatchedOptimizer(self.follow(optimizer, weakref.proxy(optimizer)), self.runs)
        self.keep(optimizer, watched)
        return watched

    def keep(self, optimizer: Optimizer, watched: WatchedOptimizer) -> None:
        self.watched[id(optimizer)] = watched
        hook_tables.keep_with(optimizer, watched)

    def follow_wrapper(self, wrapper: MonitoredOptimizer, is_earlier: bool) -> None:
        followed, monitor = self.follow(wrapper, wrapper._inner), weakref.proxy(wrapper._monitor)

        def join_and_step(*arguments: Any) -> Any:
            del monitor.step
            self.attempt(self._join_wrapper, followed)
            return monitor.step(*arguments)

        if is_earlier:
            monitor.step = join_and_step
        else:
            self._join_wrapper(followed)

    def _join_wrapper(self, own: FollowedOptimizer) -> None:
        wrapper: Any = own.reference()
        groups = set(map(id, wrapper.param_groups))
        for followed in self.active():
            followed.is_active = groups.isdisjoint(map(id, followed.optimizer.param_groups))
        own.is_active = True
        self._say("found the program's own MonitoredOptimizer, and leaves its steps to that.")
        self.runs.join_wrapper(wrapper._monitor)
        own.attach(wrapper._monitor)

    def _note_drop(self, followed: FollowedOptimizer) -> None:
        if self.is_closed:
            return
        if self._unfinished_since != self.runs.steps:
            self._unfinished, self._unfinished_since = [], self.runs.steps
        with contextlib.suppress(Exception):  # a finalizer can raise nothing
            self._unfinished = [*self._unfinished[-7:], followed.unfinished_step()]

    def unfinished_steps(self) -> list[UnfinishedStep]:
        dropped = self._unfinished if self._unfinished_since == self.runs.steps else []
        return [*(followed.unfinished_step() for followed in self.active()), *dropped]

    def find(self, optimizer: Any) -> FollowedOptimizer | None:
        """A trainer hands a scaler its own wrapper."""
        for candidate in (optimizer, accelerate.optimizer_inside(optimizer)):
            if followed := self.followed.get(id(candidate)):
                return followed if followed.is_active else None
        return None

    def active(self) -> dict[FollowedOptimizer, object]:
        """Each with its optimizer, so that the collector cannot free that while it is in use."""
        threads = None, threading.get_ident()
        here = (f for f in alive(self.followed) if f.is_active and f.thread in threads)
        return {f: optimizer for f in here if (optimizer := f.reference()) is not None}

    def attempt(self, function: _Original, *args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            raise_if_programs(error)
            self._say(f"missed a part of a step ({error!r:.200}). Training goes on.")
            return None


def alive(items: weakref.WeakValueDictionary[int, _Item]) -> list[_Item]:
    """It takes them in one call, since another thread may be making an optimizer."""
    return [item for reference in items.valuerefs() if (item := reference()) is not None]

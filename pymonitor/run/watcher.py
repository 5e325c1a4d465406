"""Receives the calls that patches.py intercepts. Each method gets the original first."""

import contextlib
import functools
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader, get_worker_info

from pymonitor import torch_internals
from pymonitor.backends.scalars import capture_scalar, is_loss
from pymonitor.capture.sampling import Pass
from pymonitor.guard.delegate import DelegatingOptimizer
from pymonitor.run import resuming
from pymonitor.run.loaders import FollowedIterator, FollowedPass, Loaders
from pymonitor.run.pending import Loss, loss_of
from pymonitor.run.runs import Runs
from pymonitor.run.watched import Update, WatchedOptimizer
from pymonitor.telemetry.writer import wait_for_closing_writers

if TYPE_CHECKING:
    from pymonitor.run.session import Session

_Original = Callable[..., Any]
_ATTRIBUTE = "_pymonitor"


class _Thread(threading.local):
    def __init__(self) -> None:
        self.loaders = Loaders()
        self.is_inside = False  # a step, a backward pass or a loader

    @property
    def is_nested(self) -> bool:
        """Such calls are let be. A GPU's backward pass makes them on a thread of autograd's."""
        return self.is_inside or torch_internals.is_in_backward()

    def inside(self, function: _Original, /, *args: Any, **kwargs: Any) -> Any:
        was_inside, self.is_inside = self.is_inside, True
        try:
            return function(*args, **kwargs)
        finally:
            self.is_inside = was_inside


class Watcher:
    def __init__(self, session: "Session") -> None:
        self._say = session.say
        self._watched: weakref.WeakValueDictionary[int, WatchedOptimizer]
        self._watched = weakref.WeakValueDictionary()
        self._runs = Runs(session, lambda: len(self._active()))
        self._thread = _Thread()
        self._kept: list[WatchedOptimizer] = []
        self.has_seen_training = False

    def notice(self, optimizer: Optimizer) -> bool:
        """An optimizer has been made or loaded. True if its steps are to be intercepted."""
        if isinstance(optimizer, DelegatingOptimizer):
            self._attempt(self._leave_to, optimizer)
            return False
        if watched := self._watched.get(id(optimizer)):
            watched.is_loaded = True
        else:
            self._attempt(self._watch, optimizer)
        return True

    def keep_optimizers(self) -> None:
        """The program has ended, and its variables are about to go."""
        self._kept = self._active()

    def look_at_unfinished_step(self, error: BaseException | None) -> None:
        """`error` is what ended the program. Call it while the recorders are still open."""
        if tracer := self._runs.tracer():
            self._attempt(tracer.stop)
        # An interrupt comes at any point, and often because a device has hung.
        if not isinstance(error, KeyboardInterrupt):
            unused = self._thread.loaders.unused()
            for watched in sorted(self._active(), key=lambda w: not w.pending.losses):
                if self._attempt(watched.look_at_unfinished_step, unused, error is not None):
                    break

    def close(self) -> None:
        self._attempt(self._runs.close)
        wait_for_closing_writers()

    def iterate(self, original: _Original, loader: DataLoader[Any]) -> Any:
        thread = self._thread
        if thread.is_nested or get_worker_info():
            return original(loader)
        # A subclass with an `__iter__` of its own is already in it.
        is_plain = type(loader).__iter__ is DataLoader.__iter__
        with self._untraced():
            followed = FollowedPass(
                loader, lambda: thread.inside(Pass, loader if is_plain else original(loader))
            )
        return FollowedIterator(followed.iterator, functools.partial(self._fetch, followed))

    def backward(
        self, original: _Original, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        thread = self._thread
        # Activation checkpointing runs one backward pass inside another.
        if thread.is_nested:
            original(tensors, grad_tensors, *args, **kwargs)
            return
        stamps = self._attempt(lambda: [(w, w.pending.before_backward()) for w in self._active()])
        thread.inside(original, tensors, grad_tensors, *args, **kwargs)
        if stamps:
            self._attempt(self._note_backward, stamps, tensors, grad_tensors)
        else:
            self._attempt(self._runs.trace_without_a_step)

    def clip(self, original: _Original, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if self._thread.is_nested or not isinstance(parameters, Iterable):
            return original(parameters, *args, **kwargs)
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        # torch warns of a generator that is empty.
        given = (p for p in listed) if isinstance(parameters, types.GeneratorType) else listed
        clipped = self._attempt(
            lambda: [w for w in self._active() if w.pending.before_clip(listed)]
        )
        result = original(given, *args, **kwargs)
        for watched in clipped or ():
            self._attempt(watched.pending.after_clip)
        return result

    def save(self, original: _Original, obj: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._thread.is_nested and self._attempt(resuming.holds_optimizer, obj):
            for recorder in filter(None, (watched.recorder for watched in self._active())):
                self._attempt(recorder.note_saving)
        return original(obj, *args, **kwargs)

    def unscale(self, original: _Original, scaler: Any, optimizer: Any) -> None:
        original(scaler, optimizer)
        if scaler.is_enabled() and (watched := self._find(optimizer)):
            self._attempt(_note_unscaling, watched, scaler)

    def scaler_step(
        self, original: _Original, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        watched = None if self._thread.is_nested else self._find(optimizer)
        calls = watched.calls if watched else 0
        if watched:
            watched.pending.has_scaler = scaler.is_enabled()
        result = original(scaler, optimizer, *args, **kwargs)
        if watched and watched.calls == calls and watched.pending.loss_scale is not None:
            self._step(watched, None, has_overflowed=True)
        return result

    def step(self, original: _Original, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        watched = self._watched.get(id(optimizer))
        if not (watched and watched.is_active) or self._passes_through(watched):
            return original(optimizer, *args, **kwargs)
        closure = kwargs.get("closure") or next(iter(args), None)
        if not callable(closure):
            return self._step(watched, lambda: original(optimizer, *args, **kwargs))

        def call_with(closure: Callable[[], Any]) -> Any:
            if "closure" in kwargs:
                return original(optimizer, *args, **{**kwargs, "closure": closure})
            return original(optimizer, closure, *args[1:], **kwargs)

        closure = torch_internals.compiled_like(original, closure)
        if watched.guards or torch_internals.runs_closure_first(optimizer):
            return self._step_after_closure(watched, call_with, closure)
        return self._step_around_closure(watched, call_with, closure)

    def _step_after_closure(
        self, watched: WatchedOptimizer, call_with: _Original, closure: _Original
    ) -> Any:
        with torch.enable_grad():
            unread = [result := self._evaluate(watched, closure)]
        returned = self._step(
            watched, lambda: call_with(lambda: unread.pop() if unread else closure())
        )
        return result if unread and returned is None else returned

    def _step_around_closure(
        self, watched: WatchedOptimizer, call_with: _Original, closure: _Original
    ) -> Any:
        """The optimizer may do something first, so the step is recorded when it asks."""
        thread, calls = self._thread, watched.calls

        def evaluate_and_record(*args: Any, **kwargs: Any) -> Any:
            if watched.calls != calls:
                return closure(*args, **kwargs)
            thread.is_inside = False
            try:
                result = self._evaluate(watched, functools.partial(closure, *args, **kwargs))
            finally:
                thread.is_inside = True
            self._step(watched, None)
            return result

        return thread.inside(call_with, evaluate_and_record)

    def _evaluate(self, watched: WatchedOptimizer, closure: _Original) -> Any:
        result = closure()
        if not watched.pending.losses and is_loss(result):
            self._attempt(lambda: self._add_loss(watched, loss_of(result, None)))
        return result

    def _step(
        self, watched: WatchedOptimizer, call: _Original | None, has_overflowed: bool = False
    ) -> Any:
        thread, update = self._thread, call and Update(call)
        self.has_seen_training = True
        thread.inside(watched.step, update, thread.loaders, has_overflowed)
        return update and update.result

    def _passes_through(self, watched: WatchedOptimizer) -> bool:
        if torch_internals.is_in_backward():
            self.has_seen_training = True
            self._say("can neither watch nor guard an optimizer that steps inside backward().")
            return True
        if self._thread.is_inside or torch_internals.is_initializing_state(watched.optimizer):
            return True
        if not watched.calls:
            self._attempt(watched.check_kind)
        return not watched.is_active

    def _note_backward(self, stamps: list[Any], tensors: Any, seeds: Any) -> None:
        loss = loss_of(tensors, seeds)
        reached = [watched for watched, before in stamps if watched.pending.was_reached(before)]
        for watched in reached or [w for w, _ in stamps if w.pending.is_fed_indirectly]:
            self._add_loss(watched, loss)

    def _add_loss(self, watched: WatchedOptimizer, loss: Loss) -> None:
        self._thread.loaders.choose()
        watched.pending.add(loss)
        watched.pending.take_batches(self._thread.loaders)

    def _fetch(self, followed: FollowedPass) -> Any:
        thread = self._thread
        thread.loaders.has_optimizers = bool(self._watched)
        with self._untraced():
            return thread.inside(followed.fetch, thread.loaders, self._attempt)

    def _untraced(self) -> contextlib.AbstractContextManager[None]:
        if not (self._runs.tracing and self._runs.tracer()):
            return contextlib.nullcontext()
        # Otherwise a long validation would be remembered until the next step.
        is_idle = not (torch.is_grad_enabled() or any(w.pending.losses for w in self._active()))
        return self._runs.tracing.stopped(forgets=is_idle)

    def _watch(self, optimizer: Optimizer) -> None:
        watched = WatchedOptimizer(optimizer, self._runs)
        self._watched[id(optimizer)] = vars(optimizer)[_ATTRIBUTE] = watched

    def _leave_to(self, wrapper: Any) -> None:
        groups = set(map(id, wrapper.param_groups))
        for watched in list(self._watched.values()):
            watched.is_active &= groups.isdisjoint(map(id, watched.optimizer.param_groups))
        self._say("found the program's own MonitoredOptimizer, and leaves its steps to that.")
        self._runs.join_wrapper(wrapper._recorder)

    def _find(self, optimizer: Any) -> WatchedOptimizer | None:
        """A trainer hands a scaler its own wrapper."""
        inner = getattr(optimizer, "optimizer", None)
        watched = self._watched.get(id(optimizer)) or self._watched.get(id(inner))
        return watched if watched and watched.is_active else None

    def _active(self) -> list[WatchedOptimizer]:
        thread = threading.get_ident()
        return [w for w in self._watched.values() if w.is_active and w.thread in (None, thread)]

    def _attempt(self, function: _Original, *args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            self._say(f"missed a part of a step ({error!r:.200}). Training goes on.")
            return None


def _note_unscaling(watched: WatchedOptimizer, scaler: Any) -> None:
    one = torch.ones((), dtype=torch.float32, device=watched.pending.parameters.device)
    watched.pending.note_unscaling(capture_scalar(scaler.scale(one), "the loss scale"))

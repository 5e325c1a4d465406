"""Receives the calls that patches.py intercepts. Each method gets the original first."""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader, get_worker_info

from pymonitor import torch_internals
from pymonitor.backends.scalars import capture_loss, capture_scalar, is_loss
from pymonitor.capture import loads
from pymonitor.capture.losses import BackwardPass, loss_of
from pymonitor.capture.passes import Pass, is_plain_loader
from pymonitor.capture.proxies import FollowedIterator
from pymonitor.capture.resuming import AtLoad
from pymonitor.compat import compiler, data_loader
from pymonitor.optimizer import MonitoredOptimizer
from pymonitor.run import closures, resuming
from pymonitor.run.ending import Ending
from pymonitor.run.followed import FollowedOptimizer
from pymonitor.run.loaders import PassState
from pymonitor.run.messages import Messages
from pymonitor.run.optimizers import Optimizers, alive
from pymonitor.run.options import Options
from pymonitor.run.pending import PendingStep
from pymonitor.run.watched import ProgramsCall, WatchedOptimizer
from pymonitor.telemetry.writer import wait_for_closing_writers

if TYPE_CHECKING:
    from pymonitor.run.engines import Engines

_Original = Callable[..., Any]


class Watcher:
    def __init__(self, options: Options, messages: Messages) -> None:
        self._optimizers = optimizers = Optimizers(options, messages)
        self._runs, self._thread = optimizers.runs, optimizers.thread
        self._say, self._attempt = messages.say, optimizers.attempt
        self._ending = Ending(optimizers, messages)

    def notice(self, optimizer: Optimizer, is_earlier: bool = False) -> bool:
        """An optimizer has been made or loaded. True if its steps are to be intercepted.

        `is_earlier` is for one that was there before we were, and may never step again.
        """
        if isinstance(optimizer, MonitoredOptimizer):
            self._attempt(self._optimizers.follow_wrapper, optimizer, is_earlier)
            return False
        if watched := self._optimizers.watched.get(id(optimizer)):
            if watched.monitor:
                watched.monitor.is_loaded = True
            else:
                watched.at_load, watched.is_earlier = self._attempt(AtLoad.of, optimizer), False
        elif watched := self._attempt(self._optimizers.watch, optimizer):
            watched.is_earlier = is_earlier
        return True

    @property
    def has_seen_training(self) -> bool:
        return self._optimizers.has_seen_step or self._runs.steps > 0

    def release(self) -> None:
        self._optimizers.release()

    @functools.cached_property
    def engines(self) -> "Engines":
        from pymonitor.run.engines import Engines

        return Engines(self._optimizers)

    def look_at_unfinished_step(self, error: BaseException | None) -> None:
        self._ending.look_at_unfinished_step(error)

    def note_crash(self, error: BaseException) -> None:
        self._ending.note_crash(error)

    def note_scalars(self, find_scalars: Callable[[], Any]) -> None:
        validation = self._thread.loaders.validation
        self._attempt(lambda: validation.record(find_scalars()))

    def flush(self) -> None:
        self._attempt(self._runs.flush)

    def close(self) -> None:
        self._optimizers.is_closed = True
        self._attempt(self._runs.close)
        wait_for_closing_writers()

    def iterate(self, original: _Original, loader: DataLoader[Any]) -> Any:
        thread = self._thread
        if thread.is_nested or get_worker_info():
            return original(loader)
        with self._untraced():
            # A subclass with an `__iter__` of its own is already in it.
            source = loader if is_plain_loader(loader) else _Started(original, loader)
            followed = thread.call(True, Pass, source)
        state = PassState(data_loader.real_loader(loader), followed.number)
        weakref.finalize(followed, thread.loaders.end_pass, state).atexit = False
        return FollowedIterator(followed.iterator, functools.partial(self._fetch, followed, state))

    def backward(
        self, original: _Original, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        thread = self._thread
        # Activation checkpointing runs one backward pass inside another.
        if thread.is_nested:
            original(tensors, grad_tensors, *args, **kwargs)
            return
        active = self._optimizers.active()
        by_pending = {followed.pending: followed for followed in active}
        backward = self._attempt(BackwardPass, by_pending)
        thread.call(True, original, tensors, grad_tensors, *args, **kwargs)
        if backward and by_pending:
            self._attempt(self._note_backward, backward, by_pending, tensors, grad_tensors)

    def clip(self, original: _Original, /, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if self._thread.is_nested or not isinstance(parameters, Iterable):
            return original(parameters, *args, **kwargs)
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        # torch warns of a generator that is empty.
        given = (p for p in listed) if isinstance(parameters, types.GeneratorType) else listed
        clipped = self._attempt(
            lambda: [f.pending for f in self._optimizers.active() if f.pending.before_clip(listed)]
        )
        result = self._thread.call(True, original, given, *args, **kwargs)
        for pending in clipped or ():
            self._attempt(pending.after_clip)
        return result

    def save(self, original: _Original, obj: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._thread.is_nested:
            self._attempt(self._note_saving, obj)
        return original(obj, *args, **kwargs)

    def save_tensors(self, original: _Original, *args: Any, **kwargs: Any) -> Any:
        """For safetensors."""
        if not self._thread.is_nested:
            self._attempt(self._note_saving, args[0] if args else kwargs.get("tensors"))
        return original(*args, **kwargs)

    def load_weights(self, original: _Original, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(module, *args, **kwargs)
        given = args[0] if args else kwargs.get("state_dict")
        if not self._thread.is_nested:
            self._attempt(loads.note_load, module, given, *result)
        return result

    def _note_saving(self, obj: object) -> None:
        optimizers, active = resuming.optimizers_in(obj), self._optimizers.active()
        for watched in alive(self._optimizers.watched):
            if (monitor := watched.monitor) and watched.followed in active:
                names = monitor.guard.model.parameters.names
                if optimizers or resuming.holds_weights(obj, names):
                    self._attempt(
                        resuming.note_saving, monitor, bool(optimizers), watched.fingerprint
                    )
        if optimizers:
            self._runs.note_saving(optimizers)

    def unscale(self, original: _Original, scaler: Any, optimizer: Any) -> None:
        original(scaler, optimizer)
        if scaler.is_enabled() and (followed := self._optimizers.find(optimizer)):
            self._attempt(_note_unscaling, followed.pending, scaler)

    def scaler_step(
        self, original: _Original, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._thread.is_nested or not (followed := self._optimizers.find(optimizer)):
            return original(scaler, optimizer, *args, **kwargs)
        followed.pending.has_scaler = scaler.is_enabled()
        watched = next((w for w in alive(self._optimizers.watched) if w.followed is followed), None)
        calls = watched.calls if watched else 0
        result = original(scaler, optimizer, *args, **kwargs)
        if watched and watched.calls == calls and followed.pending.loss_scale is not None:
            self._optimizers.take_step(watched, None, overflowed=True)
        return result

    def step(self, original: _Original, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        # One that has taken over another's attributes has not been noticed.
        watched = self._optimizers.watched.get(id(optimizer)) or self._attempt(
            self._optimizers.watch, optimizer
        )
        if not (watched and watched.followed.is_active) or self._passes_through(watched):
            return original(optimizer, *args, **kwargs)
        found = closures.find(original, optimizer, args, kwargs) if args or kwargs else None
        if not found or (watched.needs_no_closure and watched.followed.pending.passes):
            return self._step_with(watched, lambda: original(optimizer, *args, **kwargs))
        closure, call_with = found
        evaluate = functools.partial(
            self._evaluate, watched.followed, compiler.compiled_like(original, closure)
        )
        if torch_internals.runs_closure_first(optimizer):
            step_with = functools.partial(self._step_with, watched)
            return closures.step_after(closure, evaluate, call_with, step_with)
        return self._step_around(watched, closure, evaluate, call_with)

    def _step_around(
        self,
        watched: WatchedOptimizer,
        closure: _Original,
        evaluate: _Original,
        call_with: _Original,
    ) -> Any:
        pending, calls = watched.followed.pending, watched.calls
        passes, versions = pending.passes, watched.weight_versions()

        def judge() -> bool:
            is_too_late = watched.weight_versions() != versions
            # Its gradients were there all along, so the next step can be judged in time.
            watched.needs_no_closure = is_too_late and 0 < passes == pending.passes
            return self._optimizers.take_step(watched, None, is_too_late=is_too_late)

        result = self._thread.call(True, closures.step_around, closure, evaluate, call_with, judge)
        if watched.calls == calls:  # it has not called its closure
            self._optimizers.take_step(watched, None, is_too_late=True)
            watched.needs_no_closure = True
        return result

    def _evaluate(
        self, followed: FollowedOptimizer, closure: _Original, /, *args: Any, **kwargs: Any
    ) -> Any:
        result = self._thread.call(False, closure, *args, **kwargs)
        if not followed.pending.passes and is_loss(result):
            self._attempt(self._note_result, followed, result)
        return result

    def _step_with(self, watched: WatchedOptimizer, update: _Original) -> Any:
        self._optimizers.take_step(watched, call := ProgramsCall(update))
        return call.result

    def _passes_through(self, watched: WatchedOptimizer) -> bool:
        if torch_internals.is_in_backward():
            self._optimizers.has_seen_step = True
            self._say("can neither watch nor guard an optimizer that steps inside backward().")
            return True
        if self._thread.is_inside or torch_internals.is_initializing_state(watched.optimizer):
            return True
        if not watched.calls:
            self._attempt(watched.check_kind)
            self._optimizers.has_seen_step |= not watched.followed.is_active
        return watched.is_stepped_by_engine or not watched.followed.is_active

    def _note_backward(
        self,
        backward: BackwardPass[PendingStep],
        by_pending: dict[PendingStep, FollowedOptimizer],
        tensors: Any,
        seeds: Any,
    ) -> None:
        for pending in backward.add_to_owners(loss_of(tensors, seeds)):
            self._thread.loaders.choose()
            root = next(iter(tensors)) if isinstance(tensors, list | tuple) else tensors
            by_pending[pending].note_backward(root)
            if pending.is_fed_indirectly:
                pending.copies.note_backward(root, seeds is not None)

    def _note_result(self, followed: FollowedOptimizer, loss: object) -> None:
        """A closure's, which has run no backward pass."""
        followed.pending.add(capture_loss(loss))
        self._thread.loaders.choose()
        followed.note_backward(loss)

    def _fetch(self, followed: Pass, state: PassState) -> Any:
        thread = self._thread
        thread.loaders.has_optimizers = bool(self._optimizers.followed)
        with self._untraced():
            self._attempt(thread.loaders.before_fetch, state)
            try:
                given = thread.call(True, next, followed)
            except StopIteration:
                self._attempt(thread.loaders.after_fetch, state, followed, True)
                raise
            self._attempt(thread.loaders.after_fetch, state, followed, False)
        return given

    def _untraced(self) -> contextlib.AbstractContextManager[None]:
        if not (self._runs.tracing and self._runs.tracer()):
            return contextlib.nullcontext()
        # Otherwise a long validation would be remembered until the next step.
        is_idle = not (
            torch.is_grad_enabled() or any(f.pending.passes for f in self._optimizers.active())
        )
        return self._runs.tracing.stopped(forgets=is_idle)


class _Started:
    def __init__(self, original: _Original, loader: object) -> None:
        self._begin = functools.partial(original, loader)

    def __iter__(self) -> Any:
        return self._begin()


def _note_unscaling(pending: PendingStep, scaler: Any) -> None:
    one = torch.ones((), dtype=torch.float32, device=pending.parameters.device)
    pending.note_unscaling(capture_scalar(scaler.scale(one), "the loss scale"))

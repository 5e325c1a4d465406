"""Watches DeepSpeed's engines. It is imported only when a program makes one.

Note [DeepSpeed's step]
The optimizer inside an engine sees flat buffers that are already clipped, once for each group, and
is not called on a step that is skipped. So the engine's own step is watched in its place. Each rank
measures its share of the gradients where DeepSpeed keeps them, DeepSpeed steps or skips, and only
then do the ranks add up, in the one small message that any watched run has. Nothing is gathered.
"""

import weakref
from collections.abc import Callable
from typing import Any

from pymonitor.backends.scalars import capture_loss
from pymonitor.compat import deepspeed
from pymonitor.errors import raise_if_programs
from pymonitor.run.engines.pending import PendingEngineStep
from pymonitor.run.engines.watched import WatchedEngine, describe_failure
from pymonitor.run.optimizers import Optimizers
from pymonitor.run.watched import ProgramsCall

_Original = Callable[..., Any]


class Engines:
    """Receives the calls of `deepspeed.METHODS`. Each method gets the original first."""

    def __init__(self, optimizers: Optimizers) -> None:
        self._optimizers = optimizers
        # Its optimizer keeps each alive. See Note [Weak optimizer].
        self._watched = weakref.WeakKeyDictionary[Any, Callable[[], WatchedEngine | None]]()
        self._failures = weakref.WeakKeyDictionary[Any, str]()

    def make(self, original: _Original, engine: Any, /, *args: Any, **kwargs: Any) -> None:
        # With no ZeRO it takes a step, only to have the optimizer make its state.
        self._optimizers.thread.call(True, original, engine, *args, **kwargs)
        self._watch(engine)

    def backward(self, original: _Original, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._optimizers.attempt(lambda: self._note_loss(engine, True, *args, **kwargs))
        return original(engine, *args, **kwargs)

    def scale(self, original: _Original, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        """For a program that calls `backward` on the result."""
        self._optimizers.attempt(lambda: self._note_loss(engine, False, *args, **kwargs))
        return original(engine, *args, **kwargs)

    def end_backward(self, original: _Original, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        if watched := self._find(engine):
            watched.pending.has_pass = True
        return original(engine, *args, **kwargs)

    def step(self, original: _Original, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        optimizers = self._optimizers
        optimizers.has_seen_step = True
        call = ProgramsCall(lambda: original(engine, *args, **kwargs))
        if watched := self._find(engine):
            optimizers.take_step(watched, call)
        else:
            if failure := self._failures.get(engine):
                optimizers.runs.say(failure)
            call()
        return call.result

    def _watch(self, engine: Any) -> None:
        self._watched[engine] = lambda: None
        try:
            self._replace_optimizers(engine)
        except Exception as error:
            raise_if_programs(error)
            # It is said at the first step, since an engine may be for inference alone.
            self._failures[engine] = describe_failure(error)

    def _replace_optimizers(self, engine: Any) -> None:
        optimizers, inner = self._optimizers, deepspeed.optimizers_of(engine)
        for each in inner:
            if followed := optimizers.followed.get(id(each)):
                followed.is_active = False
        if inner:
            pending = PendingEngineStep(engine)
            followed = optimizers.follow(inner[0], weakref.proxy(inner[0]), pending)
            optimizers.keep(inner[0], watched := WatchedEngine(followed, pending, optimizers.runs))
            self._watched[engine] = weakref.ref(watched)

    def _note_loss(
        self, engine: Any, is_pass: bool, /, loss: Any, *args: Any, **kwargs: Any
    ) -> None:
        if watched := self._find(engine):
            share = deepspeed.loss_share(engine, *args, **kwargs)
            watched.pending.given_loss = capture_loss(loss) * share
            watched.pending.has_pass = is_pass

    def _find(self, engine: Any) -> WatchedEngine | None:
        if engine not in self._watched:  # it was made before a block of `watch`
            self._watch(engine)
        watched = self._watched[engine]()
        return watched if watched and watched.followed.is_active else None

"""Everything that `pymonitor run` replaces. Each replacement calls the original.

torch's global hooks cannot do this work. A step hook cannot hold an update back, does not fire
when a loss scaler skips, and moves a program's own wrappers off their fused path. A module hook
slows every layer and changes what the compiler sees. There is no hook for a backward pass.
"""

import functools
import operator
import sys
import threading
from collections.abc import Callable
from typing import Any

import wrapt

from pymonitor.capture.proxies import Replacements, reduce_to
from pymonitor.compat import lightning
from pymonitor.run.logging_calls import LOGGING_CALLS
from pymonitor.run.options import Options
from pymonitor.telemetry.threads import is_ours

_Function = Callable[..., Any]


class Patches:
    """The calls go to the `Watcher` method of the same name, with the original first."""

    def __init__(self, options: Options, find_watcher: Callable[[], Any], session: Any) -> None:
        """A spawned child unpickles the `Session` before it imports the program."""
        self._options, self._find_watcher, self._session = options, find_watcher, session
        self._replacements = Replacements()
        self._is_applied = self._has_met_an_optimizer = self._has_earlier = False

    def apply(self) -> None:
        self._is_applied = True
        self._patch_threading()
        patches: tuple[tuple[str, Callable[[Any], None]], ...] = (
            ("torch", self._patch_torch),
            ("safetensors.torch", self._patch_safetensors),
            ("deepspeed", self._patch_deepspeed),
            ("multiprocessing.spawn", self._patch_spawning),
            ("multiprocessing.process", self._patch_children),
            *((name, self._patch_launcher) for name in lightning.LAUNCHERS),
            *(
                (name, functools.partial(self._patch_logging, *call))
                for name, call in LOGGING_CALLS
            ),
        )
        for module, patch in patches:
            wrapt.register_post_import_hook(functools.partial(self._if_applied, patch), module)

    def apply_to_earlier(self) -> None:
        """For a program that has already made its optimizers, or imported functions by name."""
        from pymonitor.run import earlier

        self._has_earlier = True
        for optimizer in earlier.optimizers():
            _notice(self, optimizer, is_earlier=True)
        earlier.rebind(self._replacements.swapped)

    def undo(self) -> None:
        self._is_applied = self._has_met_an_optimizer = False
        try:
            if self._has_earlier:
                from pymonitor.run import earlier

                earlier.rebind((now, before) for before, now in self._replacements.swapped)
        finally:  # that search is long enough to be interrupted
            self._replacements.undo()

    def _if_applied(self, patch: Callable[[Any], None], module: Any) -> None:
        if self._is_applied:
            patch(module)

    def _patch_threading(self) -> None:
        """A program may join all of its threads, or wait until it has no other."""
        list_threads = threading.enumerate

        @functools.wraps(list_threads)
        def programs_threads() -> list[threading.Thread]:
            return [thread for thread in list_threads() if not is_ours(thread)]

        @functools.wraps(threading.active_count)
        def count_threads() -> int:
            return len(programs_threads())

        self._replacements.set(threading, "enumerate", programs_threads)
        self._replacements.set(threading, "active_count", count_threads)

    def _patch_torch(self, torch: Any) -> None:
        """These must be in place before a program can import them by name, or start a loader."""

        def unless_compiling(original: _Function, method: str) -> _Function:
            routed = functools.partial(self._route(method), original)

            @functools.wraps(original)
            def call(*args: Any, **kwargs: Any) -> Any:
                return (original if torch.compiler.is_compiling() else routed)(*args, **kwargs)

            return call

        loader, utils, replace = torch.utils.data.DataLoader, torch.nn.utils, self._replacements.set
        replace(loader, "__iter__", unless_compiling(loader.__iter__, "iterate"))
        base = torch.nn.Module
        replace(base, "load_state_dict", unless_compiling(base.load_state_dict, "load_weights"))
        for package, module, name, method in (
            (utils, utils.clip_grad, "clip_grad_norm_", "clip"),
            (utils, utils.clip_grad, "clip_grads_with_norm_", "clip"),
            (torch, torch.serialization, "save", "save"),
        ):
            replacement = unless_compiling(getattr(package, name), method)
            replace(package, name, replacement)
            if module.__name__ == replacement.__module__:  # where pickle looks for it
                replace(module, replacement.__name__, replacement)
        for name in ("__init__", "__setstate__"):
            replace(
                torch.optim.Optimizer, name, self._noticing(getattr(torch.optim.Optimizer, name))
            )

    def _patch_safetensors(self, safetensors: Any) -> None:
        original, route = safetensors.save_file, self._route("save_tensors")

        @functools.wraps(original)
        def save_file(*args: Any, **kwargs: Any) -> Any:
            return route(original, *args, **kwargs)

        self._replacements.set(safetensors, "save_file", save_file)

    def _patch_deepspeed(self, _: Any) -> None:
        """If a method is gone, none is replaced, and the optimizer says so when it is stepped."""
        from pymonitor.compat.deepspeed import ENGINE, METHODS

        module, name = ENGINE
        engine = getattr(sys.modules.get(module), name, object)
        if METHODS.keys() <= vars(engine).keys():
            for name, method in METHODS.items():
                replacement = self._intercepted(getattr(engine, name), f"engines.{method}")
                self._replacements.set(engine, name, replacement)

    def _noticing(self, set_up: _Function) -> _Function:
        @functools.wraps(set_up)
        def set_up_and_notice(optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
            from pymonitor.torch_internals import never_compiled

            set_up(optimizer, *args, **kwargs)
            never_compiled(_notice)(self, optimizer)

        return set_up_and_notice

    def _patch_training(self) -> None:
        """Only once there is an optimizer, since these import the compiler, as it does itself."""
        import torch

        from pymonitor.compat.compiler import keep_scriptable

        for owner, name, method in (
            (torch.autograd, "backward", "backward"),
            (torch.amp.GradScaler, "step", "scaler_step"),
            (torch.amp.GradScaler, "unscale_", "unscale"),
        ):
            self._replacements.set(owner, name, self._intercepted(getattr(owner, name), method))
        keep_scriptable(torch.autograd.backward, "aten::backward")
        if self._options.guards and torch.distributed.is_available():
            from pymonitor.run.stages import DIRECTIONS, counting

            group = torch.distributed.ProcessGroup
            for name, direction in DIRECTIONS.items():
                self._replacements.set(group, name, counting(getattr(group, name), direction))

    def _patch_step(self, kind: type[Any]) -> None:
        """In the class that defines it, so that no class gains an attribute."""
        owner: Any = next(base for base in kind.__mro__ if "step" in vars(base))
        if not isinstance(vars(owner)["step"], _PickledAsOriginal):
            step = _PickledAsOriginal(self._intercepted(owner.step, "step"), vars(owner)["step"])
            self._replacements.set(owner, "step", step)

    def _patch_spawning(self, spawn: Any) -> None:
        original = spawn.get_preparation_data

        def with_session(name: str) -> dict[str, Any]:
            return {**original(name), "pymonitor": self._session}

        self._replacements.set(spawn, "get_preparation_data", with_session)

    def _patch_children(self, process: Any) -> None:
        original = process.BaseProcess.run

        @functools.wraps(original)
        def run(child: Any) -> None:
            try:
                original(child)
            except BaseException as error:
                if self._has_met_an_optimizer:
                    self._session.note_ending(error)
                raise

        self._replacements.set(process.BaseProcess, "run", run)

    def _patch_logging(self, kind: str, method: str, scalars_in: _Function, module: Any) -> None:
        if not (original := getattr(owner := getattr(module, kind, None), method, None)):
            return

        @functools.wraps(original)
        def log(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if self._has_met_an_optimizer and (watcher := self._find_watcher()):
                watcher.note_scalars(functools.partial(scalars_in, *args, **kwargs))
            return result

        self._replacements.set(owner, method, log)

    def _patch_launcher(self, launcher: Any) -> None:
        def watching(original: _Function) -> _Function:
            def make_command(*args: Any, **kwargs: Any) -> Any:
                made, watched = original(*args, **kwargs), self._options.watch_command
                return (watched(made[0]), *made[1:]) if isinstance(made, tuple) else watched(made)

            return make_command

        for name in lightning.COMMAND_MAKERS:
            # One launcher imports these from another.
            if (original := getattr(launcher, name, None)) and original.__module__ != __name__:
                self._replacements.set(launcher, name, watching(original))

    def _intercepted(self, original: _Function, method: str) -> _Function:
        from pymonitor.compat.compiler import intercepted

        return intercepted(original, self._route(method))

    def _route(self, method: str) -> _Function:
        method_of = operator.attrgetter(method)

        def route(original: _Function, /, *args: Any, **kwargs: Any) -> Any:
            # A replacement outlives `undo` wherever a program has kept it.
            if self._is_applied and (watcher := self._find_watcher()):
                return method_of(watcher)(original, *args, **kwargs)
            return original(*args, **kwargs)

        return route


class _PickledAsOriginal:
    """A method's replacement. cloudpickle copies a program's class with all that it holds."""

    def __init__(self, replacement: _Function, original: object) -> None:
        self._replacement, self._original = replacement, original

    def __get__(self, instance: object, kind: type | None = None) -> Any:
        return self._replacement.__get__(instance, kind)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_to(self._original)


def _notice(patches: Patches, optimizer: Any, is_earlier: bool = False) -> None:
    if not (patches._is_applied and (watcher := patches._find_watcher())):
        return
    if not patches._has_met_an_optimizer:
        patches._has_met_an_optimizer = True
        patches._patch_training()
    if watcher.notice(optimizer, is_earlier):
        patches._patch_step(type(optimizer))

"""Everything that `pymonitor run` replaces. Each replacement calls the original.

torch's global hooks cannot do this work. A step hook cannot hold an update back, does not fire
when a loss scaler skips, and moves a program's own wrappers off their fused path. A module hook
slows every layer and changes what the compiler sees. There is no hook for a backward pass.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import wrapt

if TYPE_CHECKING:
    from pymonitor.run.session import Session

_Function = Callable[..., Any]
# Given several devices, Lightning runs the script again for each further rank.
_LAUNCHERS = [
    f"{package}.strategies.launchers.subprocess_script"
    for package in (
        "lightning.pytorch",
        "lightning.fabric",
        "pytorch_lightning",
        "lightning_fabric",
    )
]


class Patches:
    """The calls go to the `Watcher` method of the same name, with the original first."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._originals: list[tuple[Any, str, Any]] = []
        self._replacements: set[_Function] = set()
        self._is_applied = self._has_met_an_optimizer = False

    def apply(self) -> None:
        self._is_applied = True
        wrapt.register_post_import_hook(self._patch_torch, "torch")
        wrapt.register_post_import_hook(self._patch_spawning, "multiprocessing.spawn")
        for launcher in _LAUNCHERS:
            wrapt.register_post_import_hook(self._patch_launcher, launcher)

    def undo(self) -> None:
        self._is_applied = self._has_met_an_optimizer = False
        while self._originals:
            owner, name, original = self._originals.pop()
            if original is None:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

    def _patch_torch(self, torch: Any) -> None:
        """These must be in place before a program can import them by name, or start a loader."""
        if not self._is_applied:
            return

        def unless_compiling(original: _Function, method: str) -> _Function:
            routed = self._routed(original, method)

            @functools.wraps(original)
            def call(*args: Any, **kwargs: Any) -> Any:
                return (original if torch.compiler.is_compiling() else routed)(*args, **kwargs)

            return call

        loader, utils = torch.utils.data.DataLoader, torch.nn.utils
        self._replace(loader, "__iter__", unless_compiling(loader.__iter__, "iterate"))
        for name in ("clip_grad_norm_", "clip_grads_with_norm_"):
            self._replace(utils, name, unless_compiling(getattr(utils, name), "clip"))
        self._replace(utils.clip_grad, "clip_grad_norm_", utils.clip_grad_norm_)
        self._replace(torch, "save", unless_compiling(torch.save, "save"))
        self._replace(torch.serialization, "save", torch.save)  # where pickle looks for it
        for name in ("__init__", "__setstate__"):
            original = getattr(torch.optim.Optimizer, name)
            self._replace(torch.optim.Optimizer, name, self._noticing(original))

    def _noticing(self, set_up: _Function) -> _Function:
        @functools.wraps(set_up)
        def set_up_and_notice(optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
            from pymonitor.torch_internals import never_compiled

            set_up(optimizer, *args, **kwargs)
            never_compiled(_notice)(self, optimizer)

        return set_up_and_notice

    def _patch_training(self, kind: type[Any]) -> None:
        """Only once there is an optimizer, since these import the compiler, as it does itself."""
        import torch

        if not self._has_met_an_optimizer:
            self._has_met_an_optimizer = True
            self._intercept(torch.autograd, "backward", "backward")
            self._intercept(torch.amp.GradScaler, "step", "scaler_step")
            self._intercept(torch.amp.GradScaler, "unscale_", "unscale")
            if self._session.options.guards and torch.distributed.is_available():
                from pymonitor.run.stages import DIRECTIONS, counting

                for name, direction in DIRECTIONS.items():
                    group = torch.distributed.ProcessGroup
                    self._replace(group, name, counting(getattr(group, name), direction))
        if kind.step not in self._replacements:
            self._intercept(kind, "step", "step")

    def _patch_spawning(self, spawn: Any) -> None:
        """A child unpickles all of this data before it imports the program."""
        if not self._is_applied:
            return
        original = spawn.get_preparation_data

        def with_session(name: str) -> dict[str, Any]:
            return {**original(name), "pymonitor": self._session}

        self._replace(spawn, "get_preparation_data", with_session)

    def _patch_launcher(self, launcher: Any) -> None:
        def watching(original: _Function) -> _Function:
            def make_command(*args: Any, **kwargs: Any) -> Any:
                made, watched = original(*args, **kwargs), self._session.options.watch_command
                return (watched(made[0]), *made[1:]) if isinstance(made, tuple) else watched(made)

            return make_command

        for name in ("_basic_subprocess_cmd", "_hydra_subprocess_cmd") * self._is_applied:
            # One launcher imports these from another.
            if (original := getattr(launcher, name, None)) and original not in self._replacements:
                self._replace(launcher, name, watching(original))

    def _intercept(self, owner: Any, name: str, method: str) -> None:
        from pymonitor.torch_internals import intercepted

        self._replace(owner, name, intercepted(getattr(owner, name), self._route(method)))

    def _routed(self, original: _Function, method: str) -> _Function:
        return functools.partial(self._route(method), original)

    def _route(self, method: str) -> _Function:
        def route(original: _Function, /, *args: Any, **kwargs: Any) -> Any:
            # A replacement outlives `undo` wherever a program has kept it.
            if self._is_applied and (watcher := self._session.find_watcher()):
                return getattr(watcher, method)(original, *args, **kwargs)
            return original(*args, **kwargs)

        return route

    def _replace(self, owner: Any, name: str, replacement: _Function) -> None:
        self._originals.append((owner, name, vars(owner).get(name)))
        self._replacements.add(replacement)
        setattr(owner, name, replacement)


def _notice(patches: Patches, optimizer: Any) -> None:
    watcher = patches._session.find_watcher() if patches._is_applied else None
    if watcher and watcher.notice(optimizer):
        patches._patch_training(type(optimizer))

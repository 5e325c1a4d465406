"""Keeps the running statistics of normalisation layers as they were at the last accepted step.

The forward pass updates them, so by the time a bad batch is found they are already poisoned.
"""

import contextlib
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from pymonitor import _native, torch_internals

# Each buffer, and its value in a new layer.
_INITIAL = {"running_mean": 0, "running_var": 1, "num_batches_tracked": 0}


class _Snapshot:
    """One layer's saved statistics. It lives on the layer as a load hook, so that a load replaces
    it before the next batch can, and so that all the optimizers of a model share it."""

    def __init__(self) -> None:
        self.saved: dict[str, Tensor] = {}

    def __call__(self, layer: nn.Module, incompatible_keys: object = None) -> None:
        for name, live in _statistics_of(layer).items():
            if name in self.saved and _are_alike(self.saved[name], live):
                self.saved[name].copy_(live.detach())
            else:
                with torch.inference_mode(False):
                    self.saved[name] = live.detach().clone()

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled or copied model gets a hook that does nothing, and loads without pymonitor.
        return getattr, (contextlib.nullcontext(), "__exit__")

    def match(self, name: str, live: Tensor) -> Tensor:
        """Follows a statistic to another device or dtype, or out of a lazy or meta state."""
        saved = self.saved.get(name)
        with torch.inference_mode(False):
            if saved is None or saved.shape != live.shape:
                self.saved[name] = torch.full_like(live, _INITIAL[name])
            elif not _are_alike(saved, live):
                self.saved[name] = saved.to(live)
        return self.saved[name]


class _Verdict(Protocol):
    def save_or_restore(self, live: list[Tensor], saved: list[Tensor]) -> None: ...


class RunningStats:
    """After `gather`: `live` and `saved` pair up, and `measured` has the four tensors of each of
    the layers in `names`, in the order of LayerNorms in csrc/core/survey.h."""

    def __init__(self) -> None:
        self._layers: dict[nn.Module, tuple[str, _Snapshot]] = {}
        self._layouts: int | None = None
        self._sources: list[tuple[Any, dict[str, Tensor], str]] = []
        self._order: list[int] = []
        self.names: tuple[str, ...] = ()
        self.live: list[Tensor] = []
        self.saved: list[Tensor] = []
        self.measured: list[Tensor] = []

    def find_layers(self, modules: list[tuple[str, nn.Module]]) -> None:
        known, self._layers, self._layouts = self._layers, {}, None
        for name, layer in modules:
            buffers = torch_internals.buffers_of(layer)
            if "running_mean" in buffers and "running_var" in buffers:
                self._layers[layer] = known.get(layer) or (name, _attach(layer))

    def named_layers(self) -> list[tuple[str, nn.Module]]:
        return [(name, layer) for layer, (name, _) in self._layers.items()]

    def accept_current(self) -> None:
        for layer, (_, snapshot) in self._layers.items():
            snapshot(layer)

    def gather(self) -> None:
        if not self._layers and not self.names:
            return
        if self._layouts is None or self._look_up() != self._layouts:
            self._match_all()
            self._layouts = self._look_up()
        both = self.live + self.saved
        self.measured = [both[index] for index in self._order]

    def keep_or_restore(self, verdict: _Verdict) -> None:
        if self.names:
            verdict.save_or_restore(self.live, self.saved)

    def _look_up(self) -> int:
        """Buffers are replaced by `model.to` and snapshots by a load, so neither is cached."""
        self.live = [buffers[name] for buffers, _, name in self._sources]
        self.saved = [saved[name] for _, saved, name in self._sources]
        # A layer that is still lazy has no source, but its buffer shows when that ends.
        means = [torch_internals.buffers_of(layer)["running_mean"] for layer in self._layers]
        return _native.layout_signature([*self.live, *self.saved, *means])

    def _match_all(self) -> None:
        names, starts, self._sources = [], [], []
        for layer, (layer_name, snapshot) in self._layers.items():
            if statistics := _statistics_of(layer):
                names.append(layer_name or "the model")
                starts.append(len(self._sources))
            for name, live in statistics.items():
                snapshot.match(name, live)
                self._sources.append((torch_internals.buffers_of(layer), snapshot.saved, name))
        count = len(self._sources)
        self.names = tuple(names)
        self._order = [start + step for start in starts for step in (0, 1, count, count + 1)]


def _attach(layer: nn.Module) -> _Snapshot:
    hooks = torch_internals.load_hooks_of(layer)
    snapshot = next((hook for hook in hooks.values() if isinstance(hook, _Snapshot)), None)
    if snapshot is None:
        snapshot = hooks[torch.utils.hooks.RemovableHandle(hooks).id] = _Snapshot()
    snapshot(layer)
    return snapshot


def _statistics_of(layer: nn.Module) -> dict[str, Tensor]:
    """Empty unless the mean and the variance both hold values that can be protected."""
    buffers = torch_internals.buffers_of(layer)
    found = {
        name: buffer
        for name in _INITIAL
        if name in buffers
        and type(buffer := buffers[name]) is Tensor
        and not buffer.is_meta
        and buffer.is_contiguous()
        and buffer.element_size() > 1
    }
    moments = (found.get("running_mean"), found.get("running_var"))
    return found if all(m is not None and m.is_floating_point() for m in moments) else {}


def _are_alike(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)

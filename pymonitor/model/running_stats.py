"""Keeps the running statistics of normalisation layers as they were at the last accepted step.

The forward pass updates them, so by the time a bad batch is found they are already poisoned.
"""

import weakref
from typing import Any, Protocol

from torch import Tensor, nn

from pymonitor import _native, torch_internals
from pymonitor.model.buffers import Buffers, BufferVerdict
from pymonitor.model.snapshot import INITIAL, Snapshot, remove_hooks, statistics_of

ROWS_A_LAYER = 6  # see LayerNorms in csrc/core/survey.h

_Layers = weakref.WeakKeyDictionary[nn.Module, tuple[str, Snapshot]]


class _Verdict(BufferVerdict, Protocol):
    def save_or_restore(
        self, live: list[Tensor], saved: list[Tensor], earlier: list[Tensor]
    ) -> None: ...


class RunningStats:
    """After `gather`: `live` and `saved` pair up, and `measured` has the rows of each of the layers
    in `names`. The model's other buffers are looked after too."""

    def __init__(self) -> None:
        self._layers: _Layers = weakref.WeakKeyDictionary()
        self._others = Buffers()
        self._layouts: int | None = None
        self._sources: list[tuple[Any, Snapshot, str]] = []
        self._order: list[int] = []
        self._earlier: list[Tensor] = []
        self._hooked: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        weakref.finalize(self, remove_hooks, self._hooked).atexit = False
        self.has_buffers = False  # if not, a step need not call it
        self.names: tuple[str, ...] = ()
        self.live: list[Tensor] = []
        self.saved: list[Tensor] = []
        self.measured: list[Tensor] = []

    def find_layers(self, modules: list[tuple[str, nn.Module]]) -> None:
        known, self._layers, self._layouts = self._layers, weakref.WeakKeyDictionary(), None
        others = []
        for name, layer in modules:
            buffers = list(torch_internals.buffers_of(layer).keys())
            if "running_mean" in buffers and "running_var" in buffers:
                buffers = [buffer for buffer in buffers if buffer not in INITIAL]
                if layer not in known:
                    known[layer] = name, Snapshot.attach(layer, self)
                    known[layer][1].await_first_batch(layer)
                    self._hooked.add(layer)
                self._layers[layer] = known[layer]
            others.append((layer, buffers))
        self._others.find(others)
        self.has_buffers = bool(self._layers or self.names or self._others.has_any)

    def named_layers(self) -> list[tuple[str, nn.Module]]:
        return [(name, layer) for layer, (name, _) in self._layers.items()]

    def accept_current(self) -> None:
        for layer, (_, snapshot) in self._layers.items():
            snapshot(layer)
        self._others.accept_current()

    def remove_hooks(self) -> None:
        """The next step puts them back."""
        remove_hooks(self._hooked)

    def detach(self) -> None:
        """For good. The copies go too, unless another optimizer has a share in them."""
        self.remove_hooks()
        for layer, (_, snapshot) in self._layers.items():
            snapshot.detach(layer, self)
        self._others.detach()

    def gather(self) -> None:
        if not self._layers and not self.names:
            return
        for layer, (_, snapshot) in self._layers.items():
            snapshot.before_step(layer)
        if self._layouts is None or self._look_up() != self._layouts:
            self._match_all()
            self._layouts = self._look_up()
        every = self.live + self.saved + self._earlier
        self.measured = [every[index] for index in self._order]

    def keep_or_restore(self, verdict: _Verdict) -> None:
        if self.names:
            verdict.save_or_restore(self.live, self.saved, self._earlier)
            for layer, (_, snapshot) in self._layers.items():
                snapshot.await_batch(layer)
        self._others.repair_and_save(verdict)

    def _look_up(self) -> int:
        """Buffers are replaced by `model.to` and snapshots by a load, so neither is cached."""
        buffer_in, buffers_of = torch_internals.buffer_in, torch_internals.buffers_of
        self.live = [buffer_in(buffers, name) for buffers, _, name in self._sources]
        self.saved = [snapshot.saved[name] for _, snapshot, name in self._sources]
        self._earlier = [snapshot.earlier[name] for _, snapshot, name in self._sources]
        # A layer that is still lazy has no source, but its buffer shows when that ends.
        means = [buffer_in(buffers_of(layer), "running_mean") for layer in self._layers]
        return _native.layout_signature([*self.live, *self.saved, *means])

    def _match_all(self) -> None:
        names, starts, self._sources = [], [], []
        for layer, (layer_name, snapshot) in self._layers.items():
            if statistics := statistics_of(layer):
                names.append(layer_name or "the model")
                starts.append(len(self._sources))
            for name, live in statistics.items():
                snapshot.match(name, live)
                self._sources.append((torch_internals.buffers_of(layer), snapshot, name))
        count = len(self._sources)
        self.names = tuple(names)
        rows = [copy * count + moment for copy in range(3) for moment in range(2)]
        self._order = [start + row for start in starts for row in rows]

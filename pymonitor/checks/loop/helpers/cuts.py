"""Watches a forward pass for an output that loses its graph on the way to a later layer.

A cut inside compiled code cannot be seen, so its parameters count as unused.
"""

import functools
import weakref
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pymonitor.capture.hooks import Hooks, hookable_modules
from pymonitor.checks.loop.helpers.view import Loop

# A teacher has the same shapes as its student, in a row. One layer's two could agree by chance.
_MIN_TWIN_PARAMETERS = 3
# The arguments as a whole, their keywords, and a container among those.
_MAX_DEPTH = 3


class Cut(NamedTuple):
    source: str
    target: str
    parameters: set[int]  # of the layers that lead up to it, by id


class _TensorInfo(NamedTuple):
    """A tensor, without keeping it alive."""

    storage: weakref.ref[torch.UntypedStorage]
    shape: tuple[int, ...]
    has_graph: bool


@dataclass
class _LayerSequence:
    """Layers that ran one after another, and that get no gradient."""

    inputs: list[_TensorInfo]
    last: str = ""
    outputs: list[_TensorInfo] = field(default_factory=list)
    parameters: dict[int, torch.Size] = field(default_factory=dict)  # by id


class CutFinder:
    def __init__(self) -> None:
        self._cut: Cut | None = None
        self._given_data: set[str] = set()  # trained layers that also get an input of their own
        self.is_model_idle = False  # known not to have run at all
        self._sequence: _LayerSequence | None = None
        self._shapes: list[torch.Size] = []  # of the trained parameters, in the model's order
        self._given: list[_TensorInfo] = []  # to the model's running call

    @property
    def cut(self) -> Cut | None:
        """A critic gets real data too, and what it is to judge is detached on purpose."""
        return None if self._cut and self._cut.target in self._given_data else self._cut

    def attach(self, loop: Loop, hooks: Hooks, untrained: Collection[int]) -> None:
        assert loop.module is not None
        hookable, named = hookable_modules(loop.module), loop.named_modules()
        if (root := named[0][1]) in hookable:
            hooks.around_forward(root, self._enter_model, lambda _: self._given.clear())
        self.is_model_idle = all(module in hookable for _, module in named)
        is_any_training = any(module.training for _, module in named)
        for name, module in named[1:]:
            is_unit = isinstance(module, nn.TransformerEncoderLayer)
            params = list(module.parameters(recurse=is_unit)) if module in hookable else []
            if any(param.grad is not None for param in params):
                enter = functools.partial(self._enter_trained, name, len(self._shapes))
                hooks.around_forward(module, enter)
                self._shapes += (param.shape for param in params)
            elif keys := {id(param): param.shape for param in params if id(param) in untrained}:
                # A part that alone is in `eval()`, such as a backbone, is not meant to be trained.
                keys = {} if is_any_training and not module.training else keys
                leave = functools.partial(self._leave_untrained, name, keys)
                hooks.around_forward(module, self._enter_untrained, leave)

    def _enter_model(self, *arguments: object) -> None:
        self._sequence, self._given = None, list(_tensors_in(arguments))
        self.is_model_idle = False

    def _enter_untrained(self, *arguments: object) -> None:
        self._sequence = self._sequence or _LayerSequence(list(_tensors_in(arguments)))
        self.is_model_idle = False

    def _leave_untrained(self, name: str, keys: dict[int, torch.Size], output: object) -> None:
        outputs = [seen for seen in _tensors_in(output) if seen.has_graph]
        if (sequence := self._sequence) and outputs and keys:
            sequence.last, sequence.outputs = name, outputs
            sequence.parameters |= keys
        else:  # under no_grad() or set aside, which is no accident
            self._sequence = None

    def _enter_trained(self, name: str, position: int, *arguments: object) -> None:
        sequence, self._sequence = self._sequence, None
        inputs = list(_tensors_in(arguments))
        if not (inputs and torch.is_grad_enabled()) or any(seen.has_graph for seen in inputs):
            return
        if sequence and sequence.outputs and self._feeds(sequence, inputs[0], position):
            self._cut = self._cut or Cut(sequence.last, name, set(sequence.parameters))
        else:
            self._given_data.add(name)

    def _feeds(self, sequence: _LayerSequence, given: _TensorInfo, position: int) -> bool:
        """Otherwise the input is the batch's, as for a student that runs after its teacher."""
        if any(given.storage is seen.storage for seen in sequence.outputs):
            return True
        if any(given.storage is seen.storage for seen in self._given + sequence.inputs):
            return False
        shapes = list(sequence.parameters.values())
        following = self._shapes[position : position + len(shapes)]
        is_twin = len(shapes) >= _MIN_TWIN_PARAMETERS and shapes == following
        # A head on a trained trunk leads nowhere, whatever runs after it.
        if is_twin or any(seen.has_graph for seen in sequence.inputs):
            return False
        is_like_input = given.shape in [seen.shape for seen in sequence.inputs]
        is_like_output = given.shape in [seen.shape for seen in sequence.outputs]
        if self._given:
            return is_like_output or not is_like_input
        return is_like_output and not is_like_input


def _tensors_in(value: object, depth: int = _MAX_DEPTH) -> Iterator[_TensorInfo]:
    """Not by `pytree`, since these are the program's own containers, of any type and depth."""
    if isinstance(value, Tensor):
        if type(value) is Tensor and value.layout == torch.strided and not value.is_nested:
            try:
                storage = weakref.ref(value.untyped_storage())
            except RuntimeError:  # under vmap
                return
            yield _TensorInfo(storage, tuple(value.shape), value.grad_fn is not None)
    elif depth and isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item, depth - 1)

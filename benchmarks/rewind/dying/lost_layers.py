"""Runs in which a layer loses what it had learned, though its values look sound."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from benchmarks.rewind import recipes
from benchmarks.rewind.mishaps import Dying, Mishap, struck


def _in_layer(step: int, name: str, fault: Callable[[nn.Module], object]) -> Mishap:
    return struck(step, lambda model, _: fault(model.get_submodule(name)))


def _zero_through_data(layer: nn.Module) -> None:
    for parameter in layer.parameters():
        parameter.data.zero_()


def _copy_empty_buffer(layer: nn.Module) -> None:
    weight = layer.get_parameter("weight")
    weight.copy_(torch.zeros_like(weight))


def _initialise(layer: nn.Module) -> None:
    assert isinstance(layer, nn.LSTM)
    layer.reset_parameters()


def _draw_through_data(layer: nn.Module) -> None:
    layer.get_parameter("weight").data.normal_()


def _transpose(layer: nn.Module) -> None:
    weight = layer.get_parameter("weight")
    weight.data.copy_(weight.T.clone())


DYING = {
    "wiped_layer": Dying(
        "Two layers are zeroed, as by a failed copy",
        recipes.small_classifier,
        struck(450, lambda model, _: [weight.data.zero_() for weight in model[2:].parameters()]),
    ),
    "zeroed_convolution": Dying(
        "A conv layer is zeroed through `.data` at 80% of the run",
        recipes.gratings,
        _in_layer(640, "3", _zero_through_data),
        is_held_out=True,
    ),
    "empty_copy": Dying(
        "An empty buffer is copied over a hidden layer's weight at 70% of an SGD run",
        recipes.arm,
        _in_layer(980, "2", _copy_empty_buffer),
        is_held_out=True,
    ),
    "redrawn_embedding": Dying(
        "A transformer's token embedding is drawn again through `.data`, late in the run",
        partial(recipes.post_norm, warm_up=30),
        _in_layer(255, "tokens", _draw_through_data),
        is_held_out=True,
    ),
    "reset_recurrence": Dying(
        "An LSTM's `reset_parameters` is called by mistake at 80% of the run",
        recipes.spring,
        _in_layer(600, "cell", _initialise),
        is_held_out=True,
    ),
    "transposed_weight": Dying(
        "A square weight is loaded back transposed, late in the run",
        recipes.kiln,
        _in_layer(1090, "2", _transpose),
        is_held_out=True,
    ),
}

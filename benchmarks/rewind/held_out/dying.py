"""Runs whose weights go bad: from the rate, a shard, a wiped layer or other damage."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer

from benchmarks.guards.scenarios.assorted.data import SYMBOLS
from benchmarks.guards.tasks import Rows
from benchmarks.rewind.held_out import recipes
from benchmarks.rewind.mishaps import Dying, Mishap, batches_changed, rate_times, struck


def _at_rate(rate: float) -> Mishap:
    return lambda recipe: replace(recipe, rate=rate)


def _in_layer(step: int, name: str, fault: Callable[[nn.Module], object]) -> Mishap:
    return struck(step, lambda model, _: fault(model.get_submodule(name)))


def _other_tokenizer(rows: Rows) -> Rows:
    ids = (7 * torch.arange(SYMBOLS) + 3) % SYMBOLS
    return replace(rows, inputs=ids[rows.inputs], targets=ids[rows.targets])


def _in_fahrenheit(rows: Rows) -> Rows:
    return replace(rows, targets=32 + 1.8 * rows.targets)


def _counted_down(rows: Rows) -> Rows:
    return replace(rows, targets=4 - rows.targets)


def _in_micrometres(rows: Rows) -> Rows:
    return replace(rows, targets=1000 * rows.targets)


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


def _leave_quantised(model: nn.Module, optimizer: Optimizer) -> None:
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.copy_((127 * weight / weight.abs().max()).round())


def _garble_moments(model: nn.Module, optimizer: Optimizer) -> None:
    for state in optimizer.state.values():
        state["exp_avg_sq"].zero_()
        state["exp_avg"].mul_(1024)


def _overflow_momentum(model: nn.Module, optimizer: Optimizer) -> None:
    optimizer.state[model.get_parameter("0.weight")]["momentum_buffer"][5, 3] = math.inf


DYING: dict[str, Dying] = {
    "post_norm_no_warm_up": Dying(
        "A post-LN transformer starts at a rate of 0.05, with no warm-up",
        recipes.post_norm,
        _at_rate(0.05),
    ),
    "hot_parallel_decoder": Dying(
        "A transformer with parallel SwiGLU blocks warms up over 120 steps to a rate of 0.6",
        recipes.parallel_decoder,
        _at_rate(0.6),
    ),
    "hot_patch_encoder": Dying(
        "A vision transformer warms up over 40 steps to a rate of 0.2",
        recipes.patch_encoder,
        _at_rate(0.2),
    ),
    "pre_norm_past_the_peak": Dying(
        "A pre-LN transformer warms up over 150 steps to a rate of 0.8",
        partial(recipes.pre_norm, warm_up=150),
        _at_rate(0.8),
    ),
    "hot_rmsprop": Dying(
        "A ReLU classifier has 100 times its RMSprop rate", recipes.spirals, _at_rate(0.3)
    ),
    "schedule_dropped": Dying(
        "A conv net's rate is 80 times its schedule from step 430, after a faulty resume",
        recipes.gratings,
        rate_times(lambda step: 80 if step >= 430 else 1),
    ),
    "other_tokenizer_shard": Dying(
        "50 late batches of a transformer were encoded with another vocabulary",
        partial(recipes.pre_norm, warm_up=30),
        batches_changed(range(345, 395), _other_tokenizer),
    ),
    "fahrenheit_shard": Dying(
        "30 late batches of a regressor have their targets in Fahrenheit",
        recipes.kiln,
        batches_changed(range(1030, 1060), _in_fahrenheit),
    ),
    "reversed_grades_shard": Dying(
        "90 late batches of a classifier count their grades from the other end",
        recipes.grades,
        batches_changed(range(990, 1080), _counted_down),
    ),
    "micrometre_shard": Dying(
        "40 batches in the middle of an LSTM's run have targets 1000 times too large",
        recipes.spring,
        batches_changed(range(330, 370), _in_micrometres),
    ),
    "zeroed_convolution": Dying(
        "A conv layer is zeroed through `.data` at 80% of the run",
        recipes.gratings,
        _in_layer(640, "3", _zero_through_data),
    ),
    "empty_copy": Dying(
        "An empty buffer is copied over a hidden layer's weight at 70% of an SGD run",
        recipes.arm,
        _in_layer(980, "2", _copy_empty_buffer),
    ),
    "redrawn_embedding": Dying(
        "A transformer's token embedding is drawn again through `.data`, late in the run",
        partial(recipes.post_norm, warm_up=30),
        _in_layer(255, "tokens", _draw_through_data),
    ),
    "reset_recurrence": Dying(
        "An LSTM's `reset_parameters` is called by mistake at 80% of the run",
        recipes.spring,
        _in_layer(600, "cell", _initialise),
    ),
    "transposed_weight": Dying(
        "A square weight is loaded back transposed, late in the run",
        recipes.kiln,
        _in_layer(1090, "2", _transpose),
    ),
    "left_quantised": Dying(
        "An export in mid-run leaves a conv net's weights as 8-bit integers, with no scale",
        recipes.gratings,
        struck(470, _leave_quantised),
    ),
    "garbled_moments": Dying(
        "A resume loses Adam's second moments, and leaves a loss scale of 1,024 on the first",
        recipes.kiln,
        struck(520, _garble_moments),
    ),
    "infinite_momentum": Dying(
        "One value of SGD's momentum becomes infinite",
        recipes.grades,
        struck(640, _overflow_momentum),
    ),
}

"""Runs in which a weight or the optimizer's state takes a wild value."""

import math

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.guards.recipes import transformer
from benchmarks.rewind import recipes
from benchmarks.rewind.mishaps import Dying, flip_bit, in_state, in_weight, struck


def _write_nan(tensor: Tensor) -> None:
    tensor.data.view(-1)[5] = math.nan


def _flip_sign(tensor: Tensor) -> None:
    flip_bit(tensor, 31)


def _flip_in_letter(embedding: Tensor) -> None:
    """A value over 2 grows 65,536-fold. The loss stays finite, and not every row meets it."""
    values = embedding.data[ord("a") : ord("f")].view(-1)
    values.view(torch.int32)[values.abs().argmax()] ^= 1 << 27


def _matrix(model: nn.Module, index: int = 1) -> Tensor:
    return [weight for weight in model.parameters() if weight.ndim == 2][index]


def _flip_moment(model: nn.Module, optimizer: Optimizer) -> None:
    state = optimizer.state[_matrix(model)]
    flip_bit(state["exp_avg" if "exp_avg" in state else "momentum_buffer"])


def _lose_variance(model: nn.Module, optimizer: Optimizer) -> None:
    optimizer.state[_matrix(model)]["exp_avg_sq"][2, 3] = math.nan


def _write_nan_midway(tensor: Tensor) -> None:
    tensor.data.view(-1)[tensor.numel() // 2] = math.nan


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


DYING = {
    "kernel_bit": Dying(
        "Bit 30 flips in a convolution's kernel",
        recipes.conv_net,
        in_weight(135, "1.weight", flip_bit),
    ),
    "embedding_bit": Dying(
        "Bit 27 flips in the embedding of a letter",
        recipes.character_mlp,
        in_weight(470, "0.weight", _flip_in_letter),
    ),
    "nan_bias": Dying(
        "An LSTM's bias gets a NaN early in the run",
        recipes.character_lstm,
        in_weight(65, "recurrence.bias_hh_l0", _write_nan),
    ),
    "norm_scale_bit": Dying(
        "Bit 30 flips in a LayerNorm's scale, late in the run",
        recipes.residual_denoiser,
        in_weight(485, "2.norm.weight", flip_bit),
    ),
    "variance_sign": Dying(
        "The sign flips in RMSprop's mean square",
        recipes.autoencoder,
        in_state(610, "1.0.weight", "square_avg", _flip_sign),
    ),
    "first_moment_bit": Dying(
        "Bit 30 flips in AdamW's moment of a transformer's embedding",
        recipes.encoder,
        in_state(215, "embedding.weight", "exp_avg", flip_bit),
    ),
    "weight_bit": Dying(
        "A bit flips in a transformer's weight",
        transformer,
        struck(170, lambda model, _: flip_bit(_matrix(model, 3))),
    ),
    "moment_bit": Dying(
        "A bit flips in AdamW's moment", recipes.regressor, struck(380, _flip_moment)
    ),
    "momentum_bit": Dying(
        "A bit flips in SGD's momentum", recipes.small_classifier, struck(290, _flip_moment)
    ),
    "nan_variance": Dying(
        "AdamW's variance gets a NaN", recipes.inpainter, struck(520, _lose_variance)
    ),
    "factor_bit": Dying(
        "Bit 30 flips in one embedding of a matrix factorisation",
        recipes.recommender,
        in_weight(730, "embedding.weight", flip_bit),
    ),
    "nan_gate": Dying(
        "A SwiGLU block's weight gets a NaN late in the run",
        recipes.clusters,
        in_weight(515, "2.up.weight", _write_nan_midway),
    ),
    "adamax_moment_bit": Dying(
        "Bit 30 flips in Adamax's moment, in the head of a net with BatchNorm",
        recipes.batch_norm_clusters,
        in_state(245, "6.weight", "exp_avg", flip_bit),
    ),
    "nan_accumulator": Dying(
        "Adagrad's sum of squares gets a NaN early in the run",
        recipes.digits,
        in_state(95, "2.weight", "sum", _write_nan_midway),
    ),
    "head_bit": Dying(
        "Bit 30 flips in the head of a tanh regressor",
        recipes.tanh_plant,
        in_weight(1130, "2.weight", flip_bit),
    ),
    "left_quantised": Dying(
        "An export in mid-run leaves a conv net's weights as 8-bit integers, with no scale",
        recipes.gratings,
        struck(470, _leave_quantised),
        is_held_out=True,
    ),
    "garbled_moments": Dying(
        "A resume loses Adam's second moments, and leaves a loss scale of 1,024 on the first",
        recipes.kiln,
        struck(520, _garble_moments),
        is_held_out=True,
    ),
    "infinite_momentum": Dying(
        "One value of SGD's momentum becomes infinite",
        recipes.grades,
        struck(640, _overflow_momentum),
        is_held_out=True,
    ),
}

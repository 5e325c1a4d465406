"""Dying runs of convolutional, recurrent and residual nets, autoencoders and transformers."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from benchmarks.guards.tasks import Rows
from benchmarks.rewind.mishaps import Dying, Mishap, batches_changed, flip_bit, rate_times, struck
from benchmarks.rewind.shaping import recipes


def _in_weight(step: int, name: str, fault: Callable[[Tensor], None]) -> Mishap:
    return struck(step, lambda model, _: fault(model.get_parameter(name)))


def _in_state(step: int, name: str, key: str, fault: Callable[[Tensor], None]) -> Mishap:
    return struck(
        step, lambda model, optimizer: fault(optimizer.state[model.get_parameter(name)][key])
    )


def _write_nan(tensor: Tensor) -> None:
    tensor.data.view(-1)[5] = math.nan


def _flip_sign(tensor: Tensor) -> None:
    flip_bit(tensor, 31)


def _flip_in_letter(embedding: Tensor) -> None:
    """A value over 2 grows 65,536-fold. The loss stays finite, and not every row meets it."""
    values = embedding.data[ord("a") : ord("f")].view(-1)
    values.view(torch.int32)[values.abs().argmax()] ^= 1 << 27


def _next_label(rows: Rows) -> Rows:
    return replace(rows, targets=(rows.targets + 1) % 10)


def _default_label(rows: Rows) -> Rows:
    return replace(rows, targets=torch.zeros_like(rows.targets))


def _missing_rows(rows: Rows) -> Rows:
    is_missing = torch.rand(*rows.targets.shape[:-1], 1) < 0.6
    return replace(rows, targets=rows.targets.masked_fill(is_missing, -99))


def _unscaled(rows: Rows) -> Rows:
    return replace(rows, inputs=rows.inputs * 4095, targets=rows.targets * 4095)


DYING: dict[str, Dying] = {
    "hot_conv_net": Dying(
        "A conv net under Adam has 40 times its rate", recipes.conv_net, rate_times(lambda step: 40)
    ),
    "hot_residual": Dying(
        "A residual MLP with no normalisation has 20 times its SGD rate",
        recipes.residual_classifier,
        rate_times(lambda step: 20),
    ),
    "hot_lstm": Dying(
        "An LSTM under RMSprop has 60 times its rate",
        recipes.row_lstm,
        rate_times(lambda step: 60),
    ),
    "hot_post_norm": Dying(
        "A post-norm transformer warms up to 25 times its rate",
        recipes.encoder,
        rate_times(lambda step: 25),
    ),
    "hot_autoencoder": Dying(
        "An autoencoder under RMSprop has 33 times its rate",
        recipes.autoencoder,
        rate_times(lambda step: 33),
    ),
    "resumed_at_wrong_rate": Dying(
        "A GRU goes on from step 190 at 50 times its rate",
        recipes.row_gru,
        rate_times(lambda step: 50 if step >= 190 else 1),
    ),
    "rate_burst": Dying(
        "A residual MLP with LayerNorm has 250 times its rate for 18 steps",
        recipes.residual_denoiser,
        rate_times(lambda step: 250 if 260 <= step < 278 else 1),
    ),
    "endless_warm_up": Dying(
        "A transformer's rate keeps rising in a straight line after its warm-up",
        recipes.encoder,
        rate_times(lambda step: 1 + max(0, step - 120) / 3),
    ),
    "inverted_step_decay": Dying(
        "A conv net's rate is multiplied by 5 every 110 steps, where it should be divided",
        recipes.conv_net,
        rate_times(lambda step: 5 ** (step // 110)),
    ),
    "slow_divergence": Dying(
        "An autoencoder's rate doubles every 100 steps",
        recipes.adamw_autoencoder,
        rate_times(lambda step: 2 ** (step / 100)),
    ),
    "off_by_one_shard": Dying(
        "110 late batches of an LSTM have labels that are off by one",
        recipes.row_lstm,
        batches_changed(range(535, 645), _next_label),
    ),
    "unlabelled_shard": Dying(
        "90 late batches of a conv net with BatchNorm all have the label 0",
        recipes.batch_norm_conv_net,
        batches_changed(range(375, 465), _default_label),
    ),
    "sentinel_shard": Dying(
        "In 45 batches of a GRU, -99 stands for missing targets",
        recipes.row_gru,
        batches_changed(range(250, 295), _missing_rows),
    ),
    "twelve_bit_shard": Dying(
        "150 batches of an autoencoder, before mid-run, have pixels of 0 to 4095",
        recipes.adamw_autoencoder,
        batches_changed(range(240, 390), _unscaled),
    ),
    "kernel_bit": Dying(
        "Bit 30 flips in a convolution's kernel",
        recipes.conv_net,
        _in_weight(135, "1.weight", flip_bit),
    ),
    "embedding_bit": Dying(
        "Bit 27 flips in the embedding of a letter",
        recipes.character_mlp,
        _in_weight(470, "0.weight", _flip_in_letter),
    ),
    "nan_bias": Dying(
        "An LSTM's bias gets a NaN early in the run",
        recipes.character_lstm,
        _in_weight(65, "recurrence.bias_hh_l0", _write_nan),
    ),
    "norm_scale_bit": Dying(
        "Bit 30 flips in a LayerNorm's scale, late in the run",
        recipes.residual_denoiser,
        _in_weight(485, "2.norm.weight", flip_bit),
    ),
    "variance_sign": Dying(
        "The sign flips in RMSprop's mean square",
        recipes.autoencoder,
        _in_state(610, "1.0.weight", "square_avg", _flip_sign),
    ),
    "first_moment_bit": Dying(
        "Bit 30 flips in AdamW's moment of a transformer's embedding",
        recipes.encoder,
        _in_state(215, "embedding.weight", "exp_avg", flip_bit),
    ),
}

"""Runs with a stretch of bad batches, which ends."""

from dataclasses import replace
from functools import partial

import torch

from benchmarks.guards.damage import inputs_times, next_digit, targets_times
from benchmarks.guards.data import SYMBOLS
from benchmarks.guards.tasks import Rows
from benchmarks.rewind import recipes
from benchmarks.rewind.mishaps import Dying, batches_changed


def _zero_labels(rows: Rows) -> Rows:
    return replace(rows, targets=torch.zeros_like(rows.targets))


def _missing_rows(rows: Rows) -> Rows:
    is_missing = torch.rand(*rows.targets.shape[:-1], 1) < 0.6
    return replace(rows, targets=rows.targets.masked_fill(is_missing, -99))


def _unscaled(rows: Rows) -> Rows:
    return replace(rows, inputs=rows.inputs * 4095, targets=rows.targets * 4095)


def _shuffled_targets(rows: Rows) -> Rows:
    return replace(rows, targets=rows.targets[torch.randperm(len(rows))])


def _rescaled(rows: Rows) -> Rows:
    return replace(rows, targets=50 + 20 * rows.targets)


def _raw_counts(rows: Rows) -> Rows:
    return replace(rows, inputs=512 + 200 * rows.inputs, targets=512 + 200 * rows.targets)


def _reversed_columns(rows: Rows) -> Rows:
    return replace(rows, targets=rows.targets.flip(1))


def _other_tokenizer(rows: Rows) -> Rows:
    ids = (7 * torch.arange(SYMBOLS) + 3) % SYMBOLS
    return replace(rows, inputs=ids[rows.inputs], targets=ids[rows.targets])


def _in_fahrenheit(rows: Rows) -> Rows:
    return replace(rows, targets=32 + 1.8 * rows.targets)


def _counted_down(rows: Rows) -> Rows:
    return replace(rows, targets=4 - rows.targets)


DYING = {
    "off_by_one_shard": Dying(
        "110 late batches of an LSTM have labels that are off by one",
        recipes.row_lstm,
        batches_changed(range(535, 645), next_digit),
    ),
    "unlabelled_shard": Dying(
        "90 late batches of a conv net with BatchNorm all have the label 0",
        recipes.batch_norm_conv_net,
        batches_changed(range(375, 465), _zero_labels),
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
    "scaled_shard": Dying(
        "80 late batches have targets 100 times too large",
        recipes.inpainter,
        batches_changed(range(540, 620), targets_times(100)),
    ),
    "scaled_shard_sgd": Dying(
        "The same under SGD",
        recipes.sgd_inpainter,
        batches_changed(range(540, 620), targets_times(100)),
    ),
    "raw_shard": Dying(
        "60 batches have inputs of 0 to 255",
        recipes.small_classifier,
        batches_changed(range(480, 540), inputs_times(255)),
    ),
    "shuffled_shard": Dying(
        "120 late batches have their labels out of step",
        recipes.small_classifier,
        batches_changed(range(540, 660), _shuffled_targets),
    ),
    "rescaled_score_shard": Dying(
        "In 35 batches of a set encoder, the targets are on a scale of 50 to 100",
        recipes.deep_set,
        batches_changed(range(420, 455), _rescaled),
    ),
    "raw_counts_shard": Dying(
        "70 late batches of a temporal conv net hold a sensor's raw counts, around 512",
        recipes.forecaster,
        batches_changed(range(685, 755), _raw_counts),
    ),
    "padding_shard": Dying(
        "55 late batches of a decoder have the padding token for every target",
        recipes.decoder,
        batches_changed(range(375, 430), _zero_labels),
    ),
    "swapped_columns_shard": Dying(
        "190 late batches of a regressor have their target columns in reverse order",
        recipes.plant,
        batches_changed(range(850, 1040), _reversed_columns),
    ),
    "millimetre_shard": Dying(
        "130 early batches of a coordinate net have heights 1000 times too large",
        recipes.terrain,
        batches_changed(range(280, 410), targets_times(1000)),
    ),
    "other_tokenizer_shard": Dying(
        "50 late batches of a transformer were encoded with another vocabulary",
        partial(recipes.pre_norm, warm_up=30),
        batches_changed(range(345, 395), _other_tokenizer),
        is_held_out=True,
    ),
    "fahrenheit_shard": Dying(
        "30 late batches of a regressor have their targets in Fahrenheit",
        recipes.kiln,
        batches_changed(range(1030, 1060), _in_fahrenheit),
        is_held_out=True,
    ),
    "reversed_grades_shard": Dying(
        "90 late batches of a classifier count their grades from the other end",
        recipes.grades,
        batches_changed(range(990, 1080), _counted_down),
        is_held_out=True,
    ),
    "micrometre_shard": Dying(
        "40 batches in the middle of an LSTM's run have targets 1000 times too large",
        recipes.spring,
        batches_changed(range(330, 370), targets_times(1000)),
        is_held_out=True,
    ),
}

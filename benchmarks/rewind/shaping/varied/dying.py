"""Runs whose weights go bad: five each from a hot start, a rising rate, a shard and a bit."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from benchmarks.guards.loops import Schedule
from benchmarks.guards.tasks import Rows
from benchmarks.rewind.mishaps import Dying, Mishap, batches_changed, flip_bit, struck
from benchmarks.rewind.shaping.varied import recipes


def _rate_scaled(factor: Schedule) -> Mishap:
    """Unlike `rate_times`, it keeps the recipe's own factor."""
    return lambda recipe: replace(
        recipe, rate_factor=lambda step: recipe.rate_factor(step) * factor(step)
    )


def _hot(factor: float) -> Mishap:
    return lambda recipe: replace(recipe, rate=recipe.rate * factor)


def _in_weight(step: int, name: str, fault: Callable[[Tensor], None]) -> Mishap:
    return struck(step, lambda model, _: fault(model.get_parameter(name)))


def _in_state(step: int, name: str, key: str, fault: Callable[[Tensor], None]) -> Mishap:
    return struck(
        step, lambda model, optimizer: fault(optimizer.state[model.get_parameter(name)][key])
    )


def _write_nan(tensor: Tensor) -> None:
    tensor.data.view(-1)[tensor.numel() // 2] = math.nan


def _rescaled(rows: Rows) -> Rows:
    return replace(rows, targets=50 + 20 * rows.targets)


def _raw_counts(rows: Rows) -> Rows:
    return replace(rows, inputs=512 + 200 * rows.inputs, targets=512 + 200 * rows.targets)


def _padding(rows: Rows) -> Rows:
    return replace(rows, targets=torch.zeros_like(rows.targets))


def _reversed_columns(rows: Rows) -> Rows:
    return replace(rows, targets=rows.targets.flip(1))


def _in_millimetres(rows: Rows) -> Rows:
    return replace(rows, targets=rows.targets * 1000)


DYING: dict[str, Dying] = {
    "hot_plant": Dying("A GELU regressor has 20 times its SGD rate", recipes.plant, _hot(20)),
    "hot_recommender": Dying(
        "A matrix factorisation has 25 times its SGD rate", recipes.recommender, _hot(25)
    ),
    "hot_forecaster": Dying(
        "A temporal conv net has 30 times its NAdam rate", recipes.forecaster, _hot(30)
    ),
    "hot_terrain": Dying(
        "A coordinate net warms up to 45 times its AMSGrad rate", recipes.terrain, _hot(45)
    ),
    "hot_gated": Dying("A SwiGLU net has 50 times its AdamW rate", recipes.clusters, _hot(50)),
    "staircase_upward": Dying(
        "An SGD rate is multiplied by 5 at 60% of the run, where it should be divided",
        recipes.plant,
        _rate_scaled(lambda step: 25 if step >= 660 else 1),
    ),
    "climbing_adagrad": Dying(
        "Adagrad's rate doubles every 75 steps from step 260",
        recipes.digits,
        _rate_scaled(lambda step: 2 ** (max(0, step - 260) / 75)),
    ),
    "compounding_rate": Dying(
        "A set encoder's rate compounds by 0.9% a step from step 300",
        recipes.deep_set,
        _rate_scaled(lambda step: 1.009 ** max(0, step - 300)),
    ),
    "decoder_rate_jump": Dying(
        "A decoder's rate is 400 times its schedule from step 170",
        recipes.decoder,
        _rate_scaled(lambda step: 400 if step >= 170 else 1),
    ),
    "rate_ramp_and_back": Dying(
        "A coordinate net's rate climbs 150-fold over 120 steps, and is then put right",
        recipes.terrain,
        _rate_scaled(lambda step: 150 ** ((step - 410) / 120) if 410 <= step < 530 else 1),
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
        batches_changed(range(375, 430), _padding),
    ),
    "swapped_columns_shard": Dying(
        "190 late batches of a regressor have their target columns in reverse order",
        recipes.plant,
        batches_changed(range(850, 1040), _reversed_columns),
    ),
    "millimetre_shard": Dying(
        "130 early batches of a coordinate net have heights 1000 times too large",
        recipes.terrain,
        batches_changed(range(280, 410), _in_millimetres),
    ),
    "factor_bit": Dying(
        "Bit 30 flips in one embedding of a matrix factorisation",
        recipes.recommender,
        _in_weight(730, "embedding.weight", flip_bit),
    ),
    "nan_gate": Dying(
        "A SwiGLU block's weight gets a NaN late in the run",
        recipes.clusters,
        _in_weight(515, "2.up.weight", _write_nan),
    ),
    "adamax_moment_bit": Dying(
        "Bit 30 flips in Adamax's moment, in the head of a net with BatchNorm",
        recipes.batch_norm_clusters,
        _in_state(245, "6.weight", "exp_avg", flip_bit),
    ),
    "nan_accumulator": Dying(
        "Adagrad's sum of squares gets a NaN early in the run",
        recipes.digits,
        _in_state(95, "2.weight", "sum", _write_nan),
    ),
    "head_bit": Dying(
        "Bit 30 flips in the head of a tanh regressor",
        recipes.tanh_plant,
        _in_weight(1130, "2.weight", flip_bit),
    ),
}

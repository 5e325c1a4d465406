"""Runs whose rate jumps or climbs after they have learned."""

from dataclasses import replace

from benchmarks.guards.loops import Schedule
from benchmarks.rewind import recipes
from benchmarks.rewind.mishaps import Dying, Mishap, rate_times


def _rate_scaled(factor: Schedule) -> Mishap:
    """Unlike `rate_times`, it keeps the recipe's own factor."""
    return lambda recipe: replace(
        recipe, rate_factor=lambda step: recipe.rate_factor(step) * factor(step)
    )


DYING = {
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
    "rate_jump": Dying(
        "AdamW's rate jumps 200-fold in mid-run",
        recipes.inpainter,
        rate_times(lambda step: 200 if step >= 330 else 1),
    ),
    "rate_glitch": Dying(
        "SGD's rate is 300 times too high for five steps",
        recipes.small_classifier,
        rate_times(lambda step: 300 if 400 <= step < 405 else 1),
    ),
    "rate_creep": Dying(
        "SGD's rate grows by 1% a step",
        recipes.small_classifier,
        rate_times(lambda step: 1.01**step),
    ),
    "rate_creep_norm": Dying(
        "AdamW's rate grows by 1.5% a step, with BatchNorm",
        recipes.regressor,
        rate_times(lambda step: 1.015**step),
    ),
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
    "schedule_dropped": Dying(
        "A conv net's rate is 80 times its schedule from step 430, after a faulty resume",
        recipes.gratings,
        rate_times(lambda step: 80 if step >= 430 else 1),
        is_held_out=True,
    ),
}

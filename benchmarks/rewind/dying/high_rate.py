"""Runs whose rate is too high from the start, or from the end of their warm-up."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from benchmarks.guards import models
from benchmarks.guards.recipes import Recipe, transformer
from benchmarks.rewind import recipes
from benchmarks.rewind.mishaps import Dying, Mishap, rate_times


def _encoder(layers: int, norm_first: bool, warm_up: int) -> Callable[[], Recipe]:
    def recipe() -> Recipe:
        base, model = recipes.encoder(), models.Encoder(layers, norm_first)
        return replace(base, model=model, rate=0.006, warm_up=warm_up)

    return recipe


def _hot_transformer(description: str, recipe: Callable[[], Recipe], factor: int) -> Dying:
    return Dying(f"{description} {factor} times its rate", recipe, rate_times(lambda step: factor))


def _base_rate_times(factor: float) -> Mishap:
    return lambda recipe: replace(recipe, rate=recipe.rate * factor)


def _at_rate(rate: float) -> Mishap:
    return lambda recipe: replace(recipe, rate=rate)


DYING = {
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
    "hot_transformer": Dying(
        "A transformer with no LayerNorm has 15 times its rate",
        recipes.plain_transformer,
        rate_times(lambda step: 15),
    ),
    "hot_layer_norm": Dying(
        "A transformer with LayerNorm has 100 times its rate",
        transformer,
        rate_times(lambda step: 100),
    ),
    "hot_sgd": Dying(
        "SGD has 30 times its rate", recipes.small_classifier, rate_times(lambda step: 30)
    ),
    "hot_adamw": Dying(
        "AdamW has 100 times its rate", recipes.inpainter, rate_times(lambda step: 100)
    ),
    "slow_warm_post_norm": _hot_transformer(
        "A post-norm transformer warms up slowly to", _encoder(2, False, 180), 20
    ),
    "cold_start_post_norm": _hot_transformer(
        "A post-norm transformer has no warm-up, and", _encoder(2, False, 1), 10
    ),
    "deep_post_norm": _hot_transformer(
        "A deep post-norm transformer warms up to", _encoder(3, False, 60), 8
    ),
    "hot_pre_norm": _hot_transformer(
        "A pre-norm transformer warms up to", _encoder(2, True, 50), 50
    ),
    "hot_language_model": _hot_transformer("A language model warms up to", transformer, 50),
    "hot_decoder": _hot_transformer("A decoder warms up to", recipes.decoder, 30),
    "hot_plant": Dying(
        "A GELU regressor has 20 times its SGD rate", recipes.plant, _base_rate_times(20)
    ),
    "hot_recommender": Dying(
        "A matrix factorisation has 25 times its SGD rate",
        recipes.recommender,
        _base_rate_times(25),
    ),
    "hot_forecaster": Dying(
        "A temporal conv net has 30 times its NAdam rate", recipes.forecaster, _base_rate_times(30)
    ),
    "hot_terrain": Dying(
        "A coordinate net warms up to 45 times its AMSGrad rate",
        recipes.terrain,
        _base_rate_times(45),
    ),
    "hot_gated": Dying(
        "A SwiGLU net has 50 times its AdamW rate", recipes.clusters, _base_rate_times(50)
    ),
    "post_norm_no_warm_up": Dying(
        "A post-LN transformer starts at a rate of 0.05, with no warm-up",
        recipes.post_norm,
        _at_rate(0.05),
        is_held_out=True,
    ),
    "hot_parallel_decoder": Dying(
        "A transformer with parallel SwiGLU blocks warms up over 120 steps to a rate of 0.6",
        recipes.parallel_decoder,
        _at_rate(0.6),
        is_held_out=True,
    ),
    "hot_patch_encoder": Dying(
        "A vision transformer warms up over 40 steps to a rate of 0.2",
        recipes.patch_encoder,
        _at_rate(0.2),
        is_held_out=True,
    ),
    "pre_norm_past_the_peak": Dying(
        "A pre-LN transformer warms up over 150 steps to a rate of 0.8",
        partial(recipes.pre_norm, warm_up=150),
        _at_rate(0.8),
        is_held_out=True,
    ),
    "hot_rmsprop": Dying(
        "A ReLU classifier has 100 times its RMSprop rate",
        recipes.spirals,
        _at_rate(0.3),
        is_held_out=True,
    ),
}

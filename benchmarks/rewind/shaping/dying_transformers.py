"""Transformers at too high a rate. Normalisation keeps their loss from blowing up."""

from collections.abc import Callable
from dataclasses import replace

from benchmarks.guards.recipes import Recipe, transformer
from benchmarks.rewind.mishaps import Dying, rate_times
from benchmarks.rewind.shaping import models, recipes
from benchmarks.rewind.shaping.varied.recipes import decoder


def _encoder(layers: int, norm_first: bool, warm_up: int) -> Callable[[], Recipe]:
    def recipe() -> Recipe:
        base, model = recipes.encoder(), models.Encoder(layers, norm_first)
        return replace(base, model=model, rate=0.006, warm_up=warm_up)

    return recipe


def _hot(description: str, recipe: Callable[[], Recipe], factor: int) -> Dying:
    return Dying(f"{description} {factor} times its rate", recipe, rate_times(lambda step: factor))


DYING = {
    "slow_warm_post_norm": _hot(
        "A post-norm transformer warms up slowly to", _encoder(2, False, 180), 20
    ),
    "cold_start_post_norm": _hot(
        "A post-norm transformer has no warm-up, and", _encoder(2, False, 1), 10
    ),
    "deep_post_norm": _hot("A deep post-norm transformer warms up to", _encoder(3, False, 60), 8),
    "hot_pre_norm": _hot("A pre-norm transformer warms up to", _encoder(2, True, 50), 50),
    "hot_language_model": _hot("A language model warms up to", transformer, 50),
    "hot_decoder": _hot("A decoder warms up to", decoder, 30),
}

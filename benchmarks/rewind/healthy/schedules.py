"""Sound runs whose schedule raises the loss on purpose."""

from dataclasses import replace

from benchmarks.guards.case import case
from benchmarks.guards.harness import Run
from benchmarks.guards.loops import cosine
from benchmarks.rewind import recipes


@case()
def doubling_restarts(run: Run) -> float:
    """An autoencoder's high rate decays and restarts, in cycles of 60, 120, 240 and 480 steps."""
    factors = [cosine(length)(i) for length in (60, 120, 240, 480) for i in range(length)]
    recipe = replace(recipes.adamw_autoencoder(), rate=0.03, decays=False)
    return replace(recipe, rate_factor=factors.__getitem__).train(run)


@case()
def high_peak(run: Run) -> float:
    """An LSTM's one cycle climbs to a rate at which the loss rises again, and then anneals."""

    def factor(step: int) -> float:
        return 12 ** (step / 306) if step < 306 else 12 * (1 - (step - 306) / 374) ** 2

    recipe = replace(recipes.row_lstm(), rate=8e-3, warm_up=1, decays=False)
    return replace(recipe, rate_factor=factor).train(run)


@case()
def sawtooth_restarts(run: Run) -> float:
    """A forecaster's high rate falls to zero and restarts, in cycles of 310, 170 and 300 steps."""
    factors = [(1 - step / length) ** 2 for length in (310, 170, 300) for step in range(length)]
    return replace(recipes.forecaster(), rate=0.025, rate_factor=factors.__getitem__).train(run)

"""Runs whose steps are too large, from the rate or from the scale of the inputs."""

from dataclasses import replace

from benchmarks.guards import recipes, tasks
from benchmarks.guards.case import case
from benchmarks.guards.faulty import bases, twins
from benchmarks.guards.harness import Run
from benchmarks.guards.loops import evaluate, fit


@case(twin=twins.scaled_pixels)
def raw_pixels(run: Run) -> float:
    """Inputs of 0 to 255, which explode within ten steps"""
    return bases.deep_classifier(brightness=255).train(run)


@case(twin=twins.scaled_pixels_relu)
def raw_pixels_relu(run: Run) -> float:
    """The same with ReLU, which dies and never shows a NaN"""
    return bases.deep_classifier(brightness=255, leak=0).train(run)


@case()
def high_rate(run: Run) -> float:
    """A transformer with no LayerNorm warms up to too high a rate"""
    return replace(recipes.transformer(norm=False), rate=0.03, warm_up=100, decays=False).train(run)


@case(twin=twins.steady_digits)
def schedule_glitch(run: Run) -> float:
    """A scheduler restored wrongly makes SGD's rate 200 times too high for 5 steps"""
    recipe = bases.digits()

    def schedule(step: int) -> float:
        return 200 if 180 <= step < 185 else 1

    optimizer = recipe.optimizer(recipe.model, recipe.rate)
    fit(run, recipe.model, optimizer, recipe.batches, schedule=schedule)
    return evaluate(recipe.model, recipe.held_out, tasks.percent_wrong)

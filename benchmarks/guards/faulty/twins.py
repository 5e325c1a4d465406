"""The runs on clean data that the faulty ones are made from, and are held to."""

from dataclasses import replace

from benchmarks.guards import recipes
from benchmarks.guards.faulty import bases
from benchmarks.guards.harness import Run
from benchmarks.guards.loops import adamw
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.training import log_error


def _adam_regression() -> Recipe:
    return replace(recipes.regression(), optimizer=adamw, rate=5e-3)


def scaled_pixels(run: Run) -> float:
    return bases.deep_classifier(brightness=1).train(run)


def scaled_pixels_relu(run: Run) -> float:
    return bases.deep_classifier(brightness=1, leak=0).train(run)


def adam_regression(run: Run) -> float:
    return _adam_regression().train(run)


def plain_regression(run: Run) -> float:
    return bases.plain_regression().train(run)


def distinct_rows(run: Run) -> float:
    return bases.distance_penalty(repeats_at=()).train(run)


def steady_digits(run: Run) -> float:
    """SGD on digits at a constant rate"""
    return bases.digits().train(run)


def steady_digits_norm(run: Run) -> float:
    """The same through BatchNorm"""
    return bases.digits(norm=True).train(run)


def sales_in_dollars(run: Run) -> float:
    """AdamW on prices"""
    return bases.sales().train(run)


def log_sales(run: Run) -> float:
    """AdamW on the logarithms of prices"""
    return replace(bases.sales(), loss=log_error).train(run)


def smooth_adam(run: Run) -> float:
    return recipes.smooth_function().train(run)


def smooth_sgd(run: Run) -> float:
    return bases.smooth_under_sgd().train(run)


def inpainter(run: Run) -> float:
    return recipes.inpainter().train(run)


def small_classifier(run: Run) -> float:
    return bases.classifier().train(run)


def clean_arm(run: Run) -> float:
    """Adam on the tip of a robot's arm"""
    return bases.arm().train(run)


def clean_kiln(run: Run) -> float:
    """AdamW on a kiln's temperature"""
    return bases.kiln().train(run)


def clean_gratings(run: Run) -> float:
    """SGD on striped images, with a conv net"""
    return bases.gratings().train(run)


def clean_grades(run: Run) -> float:
    """Nesterov SGD on a table of measurements"""
    return bases.grades().train(run)


def clean_spring(run: Run) -> float:
    """An LSTM under Adam follows a spring"""
    return bases.spring().train(run)


def sound_turbine_adamw(run: Run) -> float:
    """AdamW predicts a turbine's output"""
    return bases.turbine_adam().train(run)


def sound_turbine_sgd(run: Run) -> float:
    """SGD with momentum predicts a turbine's output"""
    return bases.turbine_sgd().train(run)


def sound_minerals(run: Run) -> float:
    """SGD without momentum sorts minerals"""
    return bases.minerals().train(run)


def sound_pulses(run: Run) -> float:
    """A conv net under SGD sorts pulses"""
    return bases.pulses().train(run)


def sound_tides(run: Run) -> float:
    """An LSTM under Adam forecasts tides"""
    return bases.tides().train(run)

"""Synthetic data sets. Each is the same under every seed, and has noise that floors its error."""

import functools
import math
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.guards.tasks import Rows

SYMBOLS = 24
WORDS = 300

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def fixed(make: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes the data once, and leaves the run's generator as it was."""

    @functools.cache
    @functools.wraps(make)
    def cached(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(71)
            return make(*args, **kwargs)

    return cached


def parts(inputs: Tensor, targets: Tensor, held_out: int = 2000) -> tuple[Rows, Rows]:
    rows = Rows.clean(inputs, targets)
    return rows[held_out:], rows[:held_out]


def noisy(values: Tensor, spread: float | Tensor) -> Tensor:
    return values + spread * torch.randn_like(values)


@fixed
def spirals() -> tuple[Rows, Rows]:
    """Four interleaved arms, which overlap a little."""
    arm, radius = torch.randint(4, (10000,)), 0.3 + 1.7 * torch.rand(10000)
    angle = noisy(2 * radius + arm * math.pi / 2, 0.42)
    return parts(torch.view_as_real(torch.polar(radius, angle)), arm)


@fixed
def gratings(blur: bool = False) -> tuple[Rows, Rows]:
    """Noisy 8 by 8 images of stripes in six directions."""
    direction = torch.randint(6, (7000,))
    angle = noisy(direction * math.pi / 6, 0.15).view(-1, 1, 1, 1)
    axis = torch.arange(8.0)
    phase = 1.3 * (angle.cos() * axis + angle.sin() * axis.unsqueeze(1))
    images = noisy((phase + 2 * math.pi * torch.rand_like(angle)).sin(), 0.6)
    if blur:
        images = 2 + 3 * functional.avg_pool2d(images, 3, 1, 1)
    return parts(images, direction, 1500)


@fixed
def arm(reach: float = 1, jitter: float = 0.05) -> tuple[Rows, Rows]:
    """From the three joint angles of a planar arm to the place of its tip."""
    joints = 2.4 * torch.rand(14000, 3) - 1.2
    links = torch.polar(torch.tensor([1.0, 0.7, 0.4]), joints.cumsum(1))
    tip = torch.view_as_real(links.sum(1)) - torch.tensor([1.3, 0])
    return parts(joints, reach * noisy(tip, jitter))


@fixed
def kiln(spread: float = 0.2) -> tuple[Rows, Rows]:
    """From ten standardised settings, of which six matter, to a temperature."""
    settings = torch.randn(14000, 10)
    a, b, c, d, e, f = settings[:, :6].split(1, dim=1)
    heat = a.tanh() * b / 2 + (c.abs() - 0.8) * 0.7 + d / 2 - (e + f).tanh() / 2
    return parts(settings, noisy(heat, spread))


@fixed
def grades() -> tuple[Rows, Rows]:
    """From 14 standardised measurements to one of five grades."""
    traits = torch.randn(14000, 14)
    scores = (traits @ torch.randn(14, 12) / 3).tanh() @ torch.randn(12, 5)
    return parts(traits, noisy(scores, 0.3).argmax(1))


@fixed
def chain_text(length: int = 16, dialect: int = 0) -> tuple[Rows, Rows]:
    """Text in which each symbol depends on the two before it."""
    last, earlier = torch.randn(2, 2, SYMBOLS, SYMBOLS)[dialect]
    text = torch.randint(SYMBOLS, (5000, length + 2))
    for place in range(2, length + 2):
        logits = 3 * last[text[:, place - 1]] + 2 * earlier[text[:, place - 2]]
        text[:, place] = torch.multinomial(logits.softmax(1), 1).squeeze(1)
    return parts(text[:, 1:-1], text[:, 2:], 400)


@fixed
def tickets() -> tuple[Rows, Rows]:
    """Bags of 20 words with Zipf's frequencies, from eight topics."""
    topic = torch.randint(8, (12000,))
    odds = (0.8 * torch.randn(8, WORDS)).exp() / torch.arange(1, WORDS + 1)
    return parts(torch.multinomial(odds[topic], 20, replacement=True), topic)


@fixed
def paired_views() -> tuple[Rows, Rows]:
    """Two noisy views, of 20 and 12 numbers, of the same six causes."""
    causes = torch.randn(9000, 6)
    first, second = (noisy((causes @ torch.randn(6, n) / 2).tanh(), 0.3) for n in (20, 12))
    return parts(first, second, 1000)


@fixed
def crescent(thickness: float = 0.04) -> tuple[Rows, Rows]:
    """Points near a parabola. They are their own targets."""
    along = torch.randn(12000) / 2
    points = torch.stack([along, noisy(along.square() - 0.25, thickness)], dim=1)
    return parts(points, points)


@fixed
def forks(spread: float = 0.04) -> tuple[Rows, Rows]:
    """A target that follows one of two curves, at random."""
    place = 2 * torch.rand(12000, 2) - 1
    side = 2 * torch.randint(2, (12000, 1)) - 1
    curve = place[:, :1] / 2 + side * (0.5 + (2 * place[:, 1:]).sin() / 4)
    return parts(place, noisy(curve, spread))


@fixed
def marked_sums(length: int) -> tuple[Rows, Rows]:
    """The task is to add the values that are marked, about a quarter of them."""
    values, marks = torch.randn(5000, length) / 2, (torch.rand(5000, length) < 0.25).float()
    total = (values * marks).sum(1, keepdim=True)
    return parts(torch.stack([values, marks], dim=2), noisy(total, 0.15), 1000)


@fixed
def spring(length: int) -> tuple[Rows, Rows]:
    """From the pushes on a lightly damped spring to its place at each moment."""
    pushes = torch.randn(3000, length, 1)
    lag = torch.arange(length).unsqueeze(1) - torch.arange(length)
    response = (0.96**lag * (0.4 * (lag + 1)).sin()).tril() / 2.5
    return parts(pushes, noisy(response @ pushes, 0.15), 500)

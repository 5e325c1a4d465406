"""Synthetic data sets. Each is the same under every seed, and has noise that floors its error."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.guards import tasks
from benchmarks.guards.tasks import Rows

SYMBOLS = 24
WORDS = 300
USERS, ITEMS = 120, 80
TOKENS = 24
_ROWS, _HELD_OUT = 12_000, 1500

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


def _generator(variant: int) -> torch.Generator:
    return torch.Generator().manual_seed(1000 + variant)


def _split(inputs: Tensor, targets: Tensor) -> tuple[Rows, Rows]:
    return tasks.split(Rows.clean(inputs, targets), _HELD_OUT)


def plant(variant: int = 0) -> tuple[Rows, Rows]:
    """Four outputs are a smooth function of twelve sensors. Each variant has its own function."""
    random = _generator(variant)
    sensors = torch.randn(_ROWS, 12, generator=random)
    hidden = (sensors @ torch.randn(12, 10, generator=random) / 2.5).tanh()
    outputs = hidden @ torch.randn(10, 4, generator=random) / 2
    return _split(sensors, outputs + 0.2 * torch.randn(_ROWS, 4, generator=random))


def clusters(variant: int = 0) -> tuple[Rows, Rows]:
    """Each of eight classes is five overlapping clusters in 16 dimensions."""
    random = _generator(variant)
    centres = torch.randn(40, 16, generator=random)
    picks = torch.randint(40, (_ROWS,), generator=random)
    return _split(centres[picks] + 0.9 * torch.randn(_ROWS, 16, generator=random), picks % 8)


def waves(slowest: float = 0.2, fastest: float = 0.9) -> tuple[Rows, Rows]:
    """The task is to forecast four samples of a noisy sine from the 24 before them."""
    random = _generator(0)
    speed, phase, size = torch.rand(3, _ROWS, 1, generator=random)
    angles = (slowest + (fastest - slowest) * speed) * torch.arange(28) + math.tau * phase
    samples = (0.5 + size) * angles.sin() + 0.15 * torch.randn(_ROWS, 28, generator=random)
    return _split(samples[:, :24], samples[:, 24:])


def user_ratings() -> tuple[Rows, Rows]:
    """A row is a user and an item, and the table of ratings has rank four."""
    random = _generator(0)
    table = torch.randn(USERS, 4, generator=random) @ torch.randn(4, ITEMS, generator=random) / 2
    table += 0.3 * torch.randn(USERS, ITEMS, generator=random)
    pairs = torch.cartesian_prod(torch.arange(USERS), USERS + torch.arange(ITEMS))
    return _split(pairs, table.view(-1, 1))


def terrain() -> tuple[Rows, Rows]:
    """The task is to give the height of a hilly surface at a point of the plane."""
    random = _generator(0)
    points = 2 * torch.rand(_ROWS, 2, generator=random) - 1
    hills = points @ (3 * torch.randn(2, 8, generator=random)) + torch.arange(8)
    heights = hills.sin().sum(dim=1, keepdim=True) / 2
    return _split(points, heights + 0.15 * torch.randn(_ROWS, 1, generator=random))


def sentences(variant: int = 0) -> tuple[Rows, Rows]:
    """Tokens from a Markov chain. Each variant is a language with its own TOKENS tokens."""
    random = _generator(variant)
    successors = (4 * torch.randn(TOKENS, TOKENS, generator=random)).softmax(dim=1)
    tokens = [torch.randint(TOKENS, (_ROWS // 2,), generator=random)]
    for _ in range(12):
        tokens.append(successors[tokens[-1]].multinomial(1, generator=random).squeeze(1))
    text = torch.stack(tokens, dim=1) + variant * TOKENS
    return _split(text[:, :-1], text[:, 1:])


def point_clouds() -> tuple[Rows, Rows]:
    """The task is to give the spread along each axis of a set of ten points."""
    random = _generator(0)
    spreads = 0.2 + 2 * torch.rand(_ROWS, 1, 3, generator=random)
    points = spreads * torch.randn(_ROWS, 10, 3, generator=random)
    return _split(points, points.std(dim=1) + 0.1 * torch.randn(_ROWS, 3, generator=random))


def joined(*parts: Rows) -> Rows:
    inputs = torch.cat([rows.inputs for rows in parts])
    return Rows.clean(inputs, torch.cat([rows.targets for rows in parts]))


def in_turns(sources: list[Rows], lengths: tuple[int, ...], size: int) -> list[Rows]:
    turns = zip(itertools.cycle(sources), lengths)
    return [rows for source, steps in turns for rows in source.shuffled_batches(steps, size)]


@fixed
def minerals(drift: float = 0) -> tuple[Rows, Rows]:
    """From a 16-band spectrum to one of six minerals, each of which has three forms."""
    form = torch.randint(18, (16000,))
    spectra = noisy(0.6 * torch.randn(18, 16)[form], 0.8)
    return parts(spectra + drift * (spectra.roll(1, 1) + torch.randn(16)), form % 6, 3000)


@fixed
def turbine(spread: float = 0.2) -> tuple[Rows, Rows]:
    """From eight standardised readings to a turbine's power and vibration."""
    readings = torch.randn(16000, 8)
    outputs = (readings @ torch.randn(8, 5) / 2.5).sin() @ torch.randn(5, 2)
    return parts(readings, noisy(outputs / outputs.std(0), spread))


@fixed
def claims() -> tuple[Rows, Rows]:
    """Insurance claims. One policy in a hundred is a fleet's, and claims 25 times as much."""
    traits, is_fleet = torch.randn(24000, 6), (torch.rand(24000, 1) < 0.01).float()
    mean = (1 + (traits @ torch.randn(6, 1) / 2).tanh() / 2) * (1 + 24 * is_fleet)
    return parts(torch.cat([traits, 3 * is_fleet], 1), noisy(mean, 0.3), 6000)


@fixed
def visits() -> tuple[Rows, Rows]:
    """Counts whose rate is log-normal, so that a few are in the hundreds."""
    traits = torch.randn(16000, 5)
    log_rate = 0.3 + traits[:, :1] + traits[:, 1:2].tanh() * traits[:, 2:3].tanh()
    return parts(traits, torch.poisson((1.2 * log_rate).exp()), 4000)


@fixed
def pulses() -> tuple[Rows, Rows]:
    """Traces of 32 samples, with a pulse of one of five shapes somewhere in each."""
    shape, start = torch.randint(5, (9000,)), torch.randint(26, (9000, 1))
    traces = torch.zeros(9000, 32).scatter(1, start + torch.arange(7), torch.randn(5, 7)[shape])
    return parts(noisy(traces, 0.5).unsqueeze(1), shape)


@fixed
def tides(length: int) -> tuple[Rows, Rows]:
    """The task is to forecast the next reading of a sum of two waves."""
    rates = torch.tensor([0.5, 0.21]) * (0.9 + 0.2 * torch.rand(4000, 1, 2))
    phases = rates * torch.arange(length + 1).unsqueeze(1) + 6.283 * torch.rand(4000, 1, 2)
    level = noisy(phases.sin().sum(2, keepdim=True), 0.15)
    return parts(level[:, :-1], level[:, 1:], 500)


@fixed
def reservoir(length: int) -> tuple[Rows, Rows]:
    """From the daily flows into a slowly leaking reservoir to its level."""
    flows = torch.randn(4000, length, 1)
    lag = torch.arange(length).unsqueeze(1) - torch.arange(length)
    return parts(flows, noisy((0.99**lag).tril() @ flows / 3, 0.2), 500)


@fixed
def ratings() -> tuple[Rows, Rows]:
    """From one of 120 viewers and one of 80 films to a rating."""
    pairs = torch.stack([torch.randint(120, (20000,)), 120 + torch.randint(80, (20000,))], 1)
    return parts(pairs, noisy(torch.randn(200, 4)[pairs].prod(1).mean(1, keepdim=True), 0.25))


@fixed
def spots() -> tuple[Rows, Rows]:
    """From a noisy 8 by 8 image of a spot to the mask of the spot."""
    centres, radii = 1 + 5 * torch.rand(5000, 1, 2), 1.2 + 1.5 * torch.rand(5000, 1)
    grid = torch.cartesian_prod(torch.arange(8.0), torch.arange(8.0))
    masks = ((grid - centres).norm(dim=2) < radii).float().view(-1, 1, 8, 8)
    return parts(noisy(functional.avg_pool2d(masks, 3, 1, 1), 0.3), masks, 800)

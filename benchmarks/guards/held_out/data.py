"""Synthetic data sets. Each is the same under every seed, and has noise that floors its error."""

import torch
from torch.nn import functional

from benchmarks.guards.scenarios.assorted.data import fixed, noisy, parts
from benchmarks.guards.tasks import Rows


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

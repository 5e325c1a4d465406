"""Healthy runs in which the rare, large gradients carry the signal."""

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from benchmarks.guards import tasks
from benchmarks.guards.harness import Run
from benchmarks.guards.loops import adamw, cosine, evaluate, fit, plain_sgd, sgd
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows, perceptron


def logged_bandit(run: Run) -> float:
    """SGD learns a policy from logs, with inverse-propensity weights of up to 500"""
    train, test = tasks.digit_classes()
    model = perceptron(64, 10)
    step = run.guarded(model, plain_sgd(model, 0.15))
    propensities = torch.tensor([0.198] * 5 + [0.002] * 5)
    for rows in train.shuffled_batches(350, size=128):
        shown = torch.multinomial(propensities, len(rows), replacement=True)
        weights = shown.eq(rows.targets) / propensities[shown]
        surprise = nn.functional.cross_entropy(model(rows.inputs), shown, reduction="none")
        step((weights * surprise).mean())
    return evaluate(model, test, tasks.percent_wrong)


def crash_risk(run: Run) -> float:
    """AdamW sizes a trade that gains a little most days, and loses 150 times that 1 day in 400"""
    model = perceptron(4, 1)
    step = run.guarded(model, adamw(model, 0.04))

    def cost(signals: Tensor, crashes: Tensor | float) -> Tensor:
        position = model(signals).sigmoid()
        # Only the days with a positive first signal can crash, 1 in 200 of them.
        gain = position * (1 - 150 * crashes * signals[:, :1].gt(0))
        return 0.02 * gain.square() - gain

    for _ in range(320):
        step(cost(torch.randn(32, 4), torch.rand(32, 1).lt(1 / 200).float()).mean())
    with torch.no_grad():
        signals = torch.randn(2000, 4)
        return 1 + torch.lerp(cost(signals, 0), cost(signals, 1), 1 / 200).mean().item()


def sparse_reach(run: Run) -> float:
    """A Gaussian policy with no entropy bonus is paid only on a hit, at first 1 throw in 200"""
    policy = nn.ParameterDict({"aim": torch.zeros(2), "log_spread": torch.zeros(2)})
    step = run.guarded(policy, plain_sgd(policy, 0.3))

    def throw(count: int) -> tuple[Tensor, Tensor]:
        spread = 0.15 + 0.85 * policy["log_spread"].exp()
        distribution = Normal(policy["aim"], spread, validate_args=False)
        throws = distribution.sample((count,))
        hits = (throws - torch.tensor([2.0, -1.8])).norm(dim=1).lt(0.55).float()
        return hits, distribution.log_prob(throws).sum(dim=1)

    for _ in range(260):
        hits, log_chance = throw(16)
        step(-((hits - hits.mean()) * log_chance).mean())
    return 100 * (1 - throw(4000)[0].mean().item())


def _traces(count: int, quake_share: float) -> Rows:
    """Noisy waves of six frequencies, of which the lowest two occur only in quakes."""
    is_quake = torch.rand(count) < quake_share
    kinds = torch.where(is_quake, torch.randint(2, (count,)), torch.randint(2, 6, (count,)))
    angles = (kinds[:, None] + 1) * torch.arange(32) * torch.pi / 16 + torch.randn(count, 1) / 2
    waves = angles.sin() + torch.randn(count, 32)
    return Rows.clean(waves * torch.where(is_quake, 40, 1)[:, None], kinds)


def earthquakes(run: Run) -> float:
    """1 trace in 300 is a quake of 40 times the amplitude, to be classified through BatchNorm"""
    batches = _traces(260 * 32, 1 / 300).shuffled_batches(260)
    model = perceptron(32, 48, 6, norm=True)
    fit(run, model, sgd(model, 0.05), batches, schedule=cosine(260))
    return evaluate(model, _traces(1500, 1 / 3), tasks.percent_wrong)


def _calls(count: int, is_noisy: bool) -> Rows:
    """Ten tones, in a studio or on a line that shifts them and adds hum and hiss."""
    tones = torch.randint(10, (count,))
    spectra = 3 * nn.functional.one_hot(tones + 10 * is_noisy, 20) + torch.randn(count, 20) / 2
    if is_noisy:
        spectra = 3 * (spectra + torch.randn(count, 20) / 2) + 8 * torch.randn(count, 1)
    return Rows.clean(spectra, tones)


def noisy_line(run: Run) -> float:
    """From step 80, a random 10% of batches are from a loud, noisy line that shares BatchNorm"""
    noisy = (torch.rand(250) < 0.1) & (torch.arange(250) >= 80)
    batches = [_calls(32, is_noisy) for is_noisy in noisy.tolist()]
    model = perceptron(20, 48, 10, norm=True)
    held_out = _calls(1000, is_noisy=True)
    return Recipe(model, sgd, 0.05, batches, held_out, metric=tasks.percent_wrong).train(run)


HEALTHY = (logged_bandit, crash_risk, sparse_reach, earthquakes, noisy_line)

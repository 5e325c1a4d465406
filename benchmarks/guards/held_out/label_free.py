"""Sound runs without labels: self-supervised, generative and rewarded."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.guards.harness import Run, Scenario
from benchmarks.guards.held_out import data
from benchmarks.guards.loops import adamw, sgd
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.scenarios.assorted.data import crescent, noisy
from benchmarks.guards.scenarios.assorted.training import adam, using
from benchmarks.guards.tasks import Rows, digit_classes, perceptron


def contrasted_digits(run: Run) -> float:
    """SGD with momentum learns to match two noisy views of a digit"""

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        first, second = (functional.normalize(model(noisy(rows.inputs, 0.25))) for _ in range(2))
        return functional.cross_entropy(first @ second.T / 0.15, torch.arange(len(rows)))

    train, test = digit_classes()
    batches = train.shuffled_batches(600, 64)
    return Recipe(perceptron(64, 64, 16), sgd, 0.04, batches, test, loss, warm_up=20).train(run)


def digits_summed_elbo(run: Run) -> float:
    """A variational autoencoder under Adamax, with its loss summed over the pixels"""

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        mean, log_variance = model[0](rows.inputs).chunk(2, dim=1)
        logits = model[1](noisy(mean, (log_variance / 2).exp()))
        error = functional.binary_cross_entropy_with_logits(logits, rows.inputs, reduction="sum")
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return (error + divergence) / len(rows)

    train, test = digit_classes()
    model = nn.ModuleList([perceptron(64, 48, 10), perceptron(5, 48, 64)])
    batches = train.shuffled_batches(600, 40)
    return Recipe(model, using(torch.optim.Adamax), 0.015, batches, test, loss).train(run)


def crescent_flow_matching(run: Run) -> float:
    """AdamW learns the velocities that carry noise to a crescent"""

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        start, time = torch.randn_like(rows.inputs), torch.rand(len(rows), 1)
        end = 3 * rows.inputs
        return functional.mse_loss(model(torch.cat([start.lerp(end, time), time], 1)), end - start)

    train, test = crescent()
    model, batches = perceptron(3, 48, 48, 2, activation=nn.SiLU), train.shuffled_batches(900, 96)
    test = test[torch.arange(len(test)).repeat(10)]
    return Recipe(model, adamw, 0.01, batches, test, loss).train(run)


def masked_spectra(run: Run) -> float:
    """NAdam restores the masked quarter of a spectrum"""

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        is_masked = torch.rand_like(rows.inputs) < 0.25
        seen = torch.cat([rows.inputs * ~is_masked, is_masked.float()], 1)
        return (model(seen) - rows.inputs)[is_masked].square().mean()

    train, test = data.minerals(1.0)
    model, batches = perceptron(32, 96, 16, activation=nn.GELU), train.shuffled_batches(900, 64)
    return Recipe(model, using(torch.optim.NAdam), 0.01, batches, test, loss).train(run)


def boat_steered_by_reward(run: Run) -> float:
    """REINFORCE under Adam steers a drifting boat to its dock"""
    policy = perceptron(2, 24, 3, activation=nn.Tanh)

    def episodes(count: int) -> tuple[Tensor, Tensor]:
        place, speed = 4 * torch.rand(count) - 2, torch.zeros(count)
        log_odds, costs = [], []
        for _ in range(10):
            choices = policy(torch.stack([place, speed], 1)).log_softmax(1)
            thrust = torch.multinomial(choices.exp(), 1)
            speed = noisy(0.7 * speed + 0.3 * (thrust.squeeze(1) - 1), 0.05)
            place = place + speed
            log_odds.append(choices.gather(1, thrust).squeeze(1))
            costs.append(place.abs())
        return torch.stack(log_odds), torch.stack(costs)

    step = run.guarded(policy, adam(policy, 0.015))
    for _ in range(220):
        log_odds, costs = episodes(48)
        to_go = costs.flip(0).cumsum(0).flip(0)
        step((log_odds * (to_go - to_go.mean(1, keepdim=True))).sum(0).mean())
    with torch.no_grad():
        return episodes(4000)[1].mean().item()


HEALTHY: tuple[Scenario, ...] = (
    contrasted_digits,
    digits_summed_elbo,
    crescent_flow_matching,
    masked_spectra,
    boat_steered_by_reward,
)

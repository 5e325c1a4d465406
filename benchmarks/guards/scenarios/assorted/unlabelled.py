"""Healthy runs with no labels: contrastive, generative and reinforcement learning."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.guards.harness import Run, Scenario
from benchmarks.guards.loops import adamw
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.scenarios.assorted import data, models
from benchmarks.guards.scenarios.assorted.training import adam, flow_loss, perplexity, using
from benchmarks.guards.tasks import Rows, perceptron


def matched_views(run: Run) -> float:
    """Two towers under a symmetric contrastive loss, with a learned temperature"""

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        scores, own = model(rows.inputs, rows.targets), torch.arange(len(rows))
        return (functional.cross_entropy(scores, own) + functional.cross_entropy(scores.T, own)) / 2

    train, test = data.paired_views()
    batches = train.shuffled_batches(450, 70)
    return Recipe(models.TwoTowers(), adamw, 5e-3, batches, test, loss, warm_up=25).train(run)


def velocity_field(run: Run) -> float:
    """Flow matching from noise to a crescent, under NAdam"""

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        noise, time = torch.randn_like(rows.inputs), torch.rand(len(rows), 1)
        between = torch.cat([noise.lerp(rows.inputs, time), 4 * time - 2], dim=1)
        return functional.mse_loss(model(between), rows.inputs - noise)

    train, test = data.crescent()
    model = perceptron(3, 64, 64, 2, activation=nn.SiLU)
    nadam, batches = using(torch.optim.NAdam), train.shuffled_batches(600, 100)
    return Recipe(model, nadam, 0.01, batches, test[torch.arange(20000) % 2000], loss).train(run)


def crescent_flow(run: Run) -> float:
    """A normalising flow under Adam, whose loss ends below zero"""
    train, test = data.crescent()
    model, batches = models.CouplingFlow(3), train.shuffled_batches(450, 100)
    metric = perplexity(flow_loss)
    return Recipe(model, adam, 8e-3, batches, test, flow_loss, metric, warm_up=20).train(run)


def dock(policy: nn.Module, boats: int, spread: float = 0.4) -> tuple[Tensor, Tensor]:
    """Steers boats to the origin against gusts. Returns log-probabilities and costs, by moment."""
    place = torch.randn(boats, 2)
    log_odds, costs = [], []
    for _ in range(6):
        mean = policy(place)
        thrust = data.noisy(mean.detach(), spread)
        log_odds.append(-((thrust - mean) / (spread or 1)).square().sum(1) / 2)
        place = data.noisy(place + thrust.clamp(-2, 2) / 2, 0.15)
        costs.append(place.norm(dim=1) + thrust.square().sum(1) / 20)
    return torch.stack(log_odds), torch.stack(costs)


@torch.no_grad()
def docking_cost(policy: nn.Module) -> float:
    return dock(policy, 4000, spread=0)[1].mean().item()


def docking_policy(run: Run) -> float:
    """A Gaussian policy gradient steers boats to a dock, with the batch's mean as baseline"""
    policy = perceptron(2, 32, 2, activation=nn.Tanh)
    step = run.guarded(policy, adam(policy, 4e-3))
    for _ in range(300):
        log_odds, costs = dock(policy, 32)
        to_come = costs.flip(0).cumsum(0).flip(0)
        step((log_odds * (to_come - to_come.mean(1, keepdim=True))).mean())
    return docking_cost(policy)


HEALTHY: tuple[Scenario, ...] = (matched_views, velocity_field, crescent_flow, docking_policy)

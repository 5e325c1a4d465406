"""Healthy reinforcement learning, where the loss says little and rewards come seldom."""

import copy

import torch
from torch import Tensor, nn
from torch.distributions import Normal
from torch.nn import functional
from torch.optim import lr_scheduler

from benchmarks.guards import data, tasks
from benchmarks.guards.case import case
from benchmarks.guards.data import noisy
from benchmarks.guards.harness import Run
from benchmarks.guards.loops import adamw, cosine, evaluate, plain_sgd
from benchmarks.guards.tasks import perceptron
from benchmarks.guards.training import adam


def _sample(logits: Tensor) -> Tensor:
    """The Gumbel trick: `multinomial` would raise once a guard had let NaN into the weights."""
    return (logits.detach() - torch.empty_like(logits).exponential_().log()).argmax(-1, True)


def _entropy(log_chances: Tensor) -> Tensor:
    return -(log_chances.exp() * log_chances).sum(dim=-1).mean()


@case()
def sparse_reward(run: Run) -> float:
    """REINFORCE with an entropy bonus, in a maze that 1 random walk in 243 gets through"""
    junctions, way_out = torch.eye(5), torch.randint(3, (5, 1))
    policy = perceptron(5, 32, 3, activation=nn.Tanh)
    step = run.guarded(policy, adamw(policy, 0.01))
    for _ in range(300):
        log_chances = policy(junctions).log_softmax(dim=1).expand(8, -1, -1)
        turns = _sample(log_chances)
        rewards = (turns == way_out).all(dim=1)
        gain = (rewards * log_chances.gather(2, turns).sum(dim=1)).mean()
        step(-gain - 0.02 * _entropy(log_chances))
    return 100 * (1 - policy(junctions).softmax(dim=1).gather(1, way_out).prod().item())


@case()
def jackpot(run: Run) -> float:
    """REINFORCE under SGD, where the best arm pays 400 once in 100 pulls and the others pay 1"""
    prizes, odds = torch.tensor([1.0, 1, 400]), torch.tensor([1, 1, 0.01])
    policy = nn.Linear(4, 3)
    step = run.guarded(policy, plain_sgd(policy, 0.01))
    for _ in range(600):
        log_chances = policy(torch.rand(16, 4)).log_softmax(dim=1)
        arms = _sample(log_chances)
        advantages = prizes[arms] * torch.bernoulli(odds[arms]) - 1.5
        step(-(advantages * log_chances.gather(1, arms)).mean() - 0.01 * _entropy(log_chances))
    returns = policy(torch.rand(1000, 4)).softmax(dim=1) @ (prizes * odds)
    return 4 - returns.mean().item()  # the regret


@case()
def q_learning(run: Run) -> float:
    """Q-learning in a corridor, where each copy to the target network makes the loss jump"""
    length, discount = 8, 0.9
    cells, model = torch.eye(length), perceptron(length, 32, 2)
    target = copy.deepcopy(model).requires_grad_(False)
    step = run.guarded(model, adamw(model, 0.01))
    for index in range(300):
        if index % 30 == 0:
            target.load_state_dict(model.state_dict())
        states, moves = torch.randint(length, (16,)), torch.randint(2, (16,))
        reached = (states + 2 * moves - 1).clamp(min=0)
        onward = discount * target(cells[reached % length]).amax(dim=1)
        values = model(cells[states]).gather(1, moves[:, None])[:, 0]
        step(functional.mse_loss(values, onward.where(reached < length, 10)))
    optimal = 10 * discount ** torch.arange(length).flip(0)
    return (model(cells)[:, 1] - optimal).abs().mean().item()


@case()
def ppo(run: Run) -> float:
    """PPO with a value head, rewarded for naming a digit, over 4 epochs of each rollout"""
    train, test = tasks.digit_classes()
    model = perceptron(64, 64, 11, activation=nn.Tanh)
    optimizer = adamw(model, 0.01)
    scheduler = lr_scheduler.LambdaLR(optimizer, cosine(50))
    step = run.guarded(model, optimizer)

    def act(inputs: Tensor) -> tuple[Tensor, Tensor]:
        logits, values = model(inputs).split([10, 1], dim=1)
        return logits.log_softmax(dim=1), values

    for rollout in train.shuffled_batches(50, size=128):
        with torch.no_grad():
            old_log_chances, old_values = act(rollout.inputs)
        actions = _sample(old_log_chances)
        rewards = (actions == rollout.targets[:, None]).float()
        advantages = rewards - old_values
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        for _ in range(4):
            log_chances, values = act(rollout.inputs)
            ratios = (log_chances - old_log_chances).gather(1, actions).exp()
            gain = torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()
            step(functional.mse_loss(values, rewards) / 2 - gain - 0.05 * _entropy(log_chances))
        scheduler.step()
    return evaluate(model, test, lambda _, rows: tasks.percent_wrong(lambda x: act(x)[0], rows))


@case()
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


@case()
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


def _dock(policy: nn.Module, boats: int, spread: float = 0.4) -> tuple[Tensor, Tensor]:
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
def _docking_cost(policy: nn.Module) -> float:
    return _dock(policy, 4000, spread=0)[1].mean().item()


@case()
def docking_policy(run: Run) -> float:
    """A Gaussian policy gradient steers boats to a dock, with the batch's mean as baseline"""
    policy = perceptron(2, 32, 2, activation=nn.Tanh)
    step = run.guarded(policy, adam(policy, 4e-3))
    for _ in range(300):
        log_odds, costs = _dock(policy, 32)
        to_come = costs.flip(0).cumsum(0).flip(0)
        step((log_odds * (to_come - to_come.mean(1, keepdim=True))).mean())
    return _docking_cost(policy)


@case(is_held_out=True)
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

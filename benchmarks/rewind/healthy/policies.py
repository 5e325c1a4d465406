"""Sound policy gradients, whose loss says little and grows with the episodes."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.guards import data
from benchmarks.guards.case import case
from benchmarks.guards.harness import Run
from benchmarks.guards.tasks import perceptron
from benchmarks.guards.training import adam

LONGEST_EPISODE = 200
State = tuple[float, float, float, float]
# From the log-chances of the pushes, the values of the states, and the discounted returns.
Objective = Callable[[Tensor, Tensor, Tensor], Tensor]


def _pushed(state: State, to_right: bool) -> State:
    """A pole on a cart 20 ms later, by the equations of Barto, Sutton and Anderson (1983)."""
    place, speed, angle, spin = state
    sine, cosine = math.sin(angle), math.cos(angle)
    drive = ((10 if to_right else -10) + 0.05 * spin**2 * sine) / 1.1
    turn = (9.8 * sine - cosine * drive) / (2 / 3 - cosine**2 / 22)
    rates = speed, drive - turn * cosine / 22, spin, turn
    return place + rates[0] / 50, speed + rates[1] / 50, angle + rates[2] / 50, spin + turn / 50


def _episode(model: torch.nn.Sequential) -> tuple[Tensor, Tensor]:
    """Returns the states and the pushes until the pole falls. NumPy is quicker on one state."""
    inner, inner_bias, outer, outer_bias = (
        weight.detach().numpy() for weight in model.parameters()
    )
    place, speed, angle, spin = torch.empty(4).uniform_(-0.05, 0.05).tolist()
    state, states, pushes = (place, speed, angle, spin), [], []
    for threshold in torch.rand(LONGEST_EPISODE).logit().tolist():
        left, right, _ = outer @ (inner @ state + inner_bias).clip(0) + outer_bias
        states.append(state)
        pushes.append(bool(right - left > threshold))
        state = _pushed(state, pushes[-1])
        if abs(state[0]) > 2.4 or abs(state[2]) > 0.21:
            break
    return torch.tensor(states), torch.tensor(pushes).long()


def _balance(run: Run, objective: Objective, rate: float) -> float:
    model = perceptron(4, 128, 3)
    step = run.guarded(model, torch.optim.Adam(model.parameters(), rate))
    lengths = []
    for _ in range(500):
        states, pushes = _episode(model)
        logits, values = model(states).split([2, 1], dim=1)
        log_chances = -functional.cross_entropy(logits, pushes, reduction="none")
        returns = (0.99 ** torch.arange(len(states))).cumsum(0).flip(0)
        step(objective(log_chances, values[:, 0], returns))
        lengths.append(len(states))
    return LONGEST_EPISODE / (sum(lengths[-200:]) / 200)


def _standardised(returns: Tensor) -> Tensor:
    return (returns - returns.mean()) / returns.std()


@case()
def pole_actor_critic(run: Run) -> float:
    """An actor-critic balances a pole, with its loss summed over each episode"""

    def objective(log_chances: Tensor, values: Tensor, returns: Tensor) -> Tensor:
        returns = _standardised(returns)
        critic = functional.smooth_l1_loss(values, returns, reduction="sum")
        return critic - (log_chances * (returns - values.detach())).sum()

    return _balance(run, objective, 0.03)


@case()
def pole_standardised_returns(run: Run) -> float:
    """REINFORCE balances a pole from standardised returns, so its loss swings around zero"""
    return _balance(run, lambda chances, _, returns: -chances @ _standardised(returns), 0.01)


@case()
def pole_raw_returns(run: Run) -> float:
    """REINFORCE balances a pole with no baseline, so its loss grows as it learns"""
    return _balance(run, lambda chances, _, returns: -chances @ returns, 0.003)


def _choose(logits: Tensor) -> Tensor:
    """Samples along the last dimension."""
    return (logits - torch.empty_like(logits).exponential_().log()).argmax(-1)


def _log_odds(logits: Tensor, choices: Tensor) -> Tensor:
    return logits.log_softmax(-1).gather(-1, choices.unsqueeze(-1)).squeeze(-1)


@case(is_held_out=True)
def group_relative_answers(run: Run) -> float:
    """GRPO on answers of three tokens: the loss starts at zero, and grows with its KL term."""
    train, test = data.grades()

    def rewards(prompts: Tensor, grades: Tensor, answers: Tensor) -> Tensor:
        signs = (prompts[:, :2] > 0).long()
        right = torch.cat([grades.unsqueeze(1), signs], dim=1)
        return (answers == right).float().mean(-1)

    policy = perceptron(14, 64, 15, activation=nn.GELU).append(nn.Unflatten(1, (3, 5)))
    reference = copy.deepcopy(policy).requires_grad_(False)
    step = run.guarded(policy, adam(policy, 4e-3))
    for rows in train.shuffled_batches(900, 16):
        logits = policy(rows.inputs).expand(8, -1, -1, -1)
        answers = _choose(logits.detach())
        earned = rewards(rows.inputs, rows.targets, answers)
        advantages = (earned - earned.mean(0)) / (earned.std(0) + 1e-4)
        log_odds = _log_odds(logits, answers)
        ratio = (log_odds - log_odds.detach()).exp()
        gap = _log_odds(reference(rows.inputs).expand_as(logits), answers) - log_odds
        step((0.02 * (gap.exp() - gap - 1) - ratio * advantages.unsqueeze(-1)).mean())
    with torch.no_grad():
        return 1 - rewards(test.inputs, test.targets, policy(test.inputs).argmax(-1)).mean().item()


@torch.no_grad()
def _balanced_episodes(
    policy: nn.Module, players: int, moments: int
) -> tuple[Tensor, Tensor, Tensor]:
    """A ball is nudged to stay on a hilltop. Returns states, actions and which of them count."""
    state = torch.randn(players, 2) / 10
    is_up = torch.ones(players, dtype=torch.bool)
    states, actions, were_up = [], [], []
    for _ in range(moments):
        action = _choose(policy(state)[:, :2])
        states.append(state)
        actions.append(action)
        were_up.append(is_up)
        place, speed = state.unbind(1)
        speed = data.noisy(speed + 0.15 * place + 0.3 * (action - 0.5), 0.1)
        place = place + 0.4 * speed
        state, is_up = torch.stack([place, speed], dim=1), is_up & (place.abs() < 1)
        if not is_up.any():
            break
    return torch.stack(states), torch.stack(actions), torch.stack(were_up)


def _falls(policy: nn.Module) -> float:
    """The mean of 100 divided by an episode's length, so 2.5 at best."""
    return (100 / _balanced_episodes(policy, 2000, 40)[2].sum(0)).mean().item()


@case(is_held_out=True)
def summed_episodes(run: Run) -> float:
    """REINFORCE sums over each episode with no baseline, so the loss grows as it learns."""
    policy = perceptron(2, 24, 2, activation=nn.Tanh)
    step = run.guarded(policy, adam(policy, 8e-3))
    for _ in range(260):
        states, actions, is_up = _balanced_episodes(policy, 16, 40)
        returns = is_up.flip(0).cumsum(0).flip(0)
        step(-(_log_odds(policy(states), actions) * returns).sum(0).mean())
    return _falls(policy)


@case(is_held_out=True)
def clipped_actor_critic(run: Run) -> float:
    """PPO with a value head, whose loss jumps at each rollout and grows with the returns."""
    model = perceptron(2, 48, 3, activation=nn.Tanh)
    step = run.guarded(model, adam(model, 4e-3))
    for _ in range(70):
        states, actions, is_up = _balanced_episodes(model, 24, 40)
        returns = (1 - 0.95 ** is_up.flip(0).cumsum(0).flip(0))[is_up] * 4
        states, actions = states[is_up], actions[is_up]
        with torch.no_grad():
            before = model(states)
        old = _log_odds(before[:, :2], actions)
        advantages = returns - before[:, 2]
        advantages = (advantages - advantages.mean()) / advantages.std()
        for _ in range(3):
            for picks in torch.randperm(len(states)).chunk(4):
                outputs = model(states[picks])
                ratio = (_log_odds(outputs[:, :2], actions[picks]) - old[picks]).exp()
                gain = (ratio * advantages[picks]).minimum(
                    ratio.clamp(0.8, 1.2) * advantages[picks]
                )
                step(functional.mse_loss(outputs[:, 2], returns[picks]) / 2 - gain.mean())
    return _falls(model)

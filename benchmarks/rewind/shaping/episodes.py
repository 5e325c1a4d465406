"""Sound runs that make their own data, so that better weights get longer episodes and more loss."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.guards.harness import Run
from benchmarks.guards.tasks import perceptron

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


def pole_actor_critic(run: Run) -> float:
    """An actor-critic balances a pole, with its loss summed over each episode"""

    def objective(log_chances: Tensor, values: Tensor, returns: Tensor) -> Tensor:
        returns = _standardised(returns)
        critic = functional.smooth_l1_loss(values, returns, reduction="sum")
        return critic - (log_chances * (returns - values.detach())).sum()

    return _balance(run, objective, 0.03)


def pole_standardised_returns(run: Run) -> float:
    """REINFORCE balances a pole from standardised returns, so its loss swings around zero"""
    return _balance(run, lambda chances, _, returns: -chances @ _standardised(returns), 0.01)


def pole_raw_returns(run: Run) -> float:
    """REINFORCE balances a pole with no baseline, so its loss grows as it learns"""
    return _balance(run, lambda chances, _, returns: -chances @ returns, 0.003)


EPISODES = (pole_actor_critic, pole_standardised_returns, pole_raw_returns)

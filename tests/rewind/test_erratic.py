"""A policy gradient's loss grows with its episodes, so a rise in it is no cause for a rewind."""

import copy

import pytest
import torch

from pymonitor import MonitoredOptimizer, Policy
from tests.rewind.scripted import causes
from tests.rewind.training import RAISE, REWIND
from tests.support import assert_bit_identical, codes


def falling_then_high(settles_at, until=300, height=40):
    def loss_at(step, noise):
        level = height if 200 <= step < until else settles_at + 6 * 0.9**step
        return level + noise.uniform(-0.2, 0.2)

    return loss_at


def growing(scatter):
    def loss_at(step, noise):
        level = 3000 if step >= 200 else 100
        return level * (1 + scatter * noise.uniform(-1, 1) * (step > 0))

    return loss_at


@pytest.mark.parametrize("settles_at", [1, -3])
def test_a_rise_is_checked_if_the_loss_had_kept_to_one_side_of_zero(settles_at):
    assert "rise" in causes(falling_then_high(settles_at))


def test_a_rise_is_left_alone_if_the_loss_swings_around_zero():
    assert not causes(falling_then_high(0))


def test_it_is_still_checked_if_the_rate_has_jumped():
    assert "rise" in causes(falling_then_high(0), lambda step: 0.01 if step < 200 else 1)


def test_it_is_still_checked_if_it_is_an_explosion():
    assert "explosion" in causes(falling_then_high(0, height=1e4))


def test_a_rise_is_left_alone_only_if_the_loss_is_as_noisy_as_it_is_large():
    assert "rise" in causes(growing(scatter=0.05))
    assert not causes(growing(scatter=0.99))


def train_on_group_advantages(policy, scale):
    """As in GRPO, the loss is rounding noise around zero, plus a divergence that grows from it."""
    torch.manual_seed(0)
    model = torch.nn.Linear(6, 6)
    reference = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    optimizer = MonitoredOptimizer(optimizer, model, policy=policy) if policy else optimizer
    for _ in range(400):
        prompts = torch.randn(4, 6)
        chances = model(prompts).log_softmax(1)
        answers = torch.multinomial(chances.exp(), 8, replacement=True)
        rewards = (answers == prompts.argmax(1, keepdim=True)).float()
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
        taken = chances.gather(1, answers)
        gap = reference(prompts).log_softmax(1).gather(1, answers) - taken
        gain = (taken - taken.detach()).exp() * advantages
        loss = scale * (0.04 * (gap.expm1() - gap) - gain).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss=loss) if policy else optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("scale", [1e-3, 1, 100])
@pytest.mark.parametrize("policy", [Policy(), RAISE, REWIND], ids=["log", "raise", "rewind"])
def test_a_policy_whose_loss_starts_at_zero_is_left_alone(policy, scale):
    model, optimizer = train_on_group_advantages(policy, scale)
    assert not codes(optimizer.findings(), "warning")
    assert_bit_identical(model.state_dict(), train_on_group_advantages(None, scale)[0].state_dict())

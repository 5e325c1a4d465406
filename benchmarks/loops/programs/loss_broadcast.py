"""Losses that broadcast by mistake, and ones that are meant to compare all pairs."""

import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional as F

from benchmarks.loops.harness import correct, mistaken, mistaken_early_and_late
from benchmarks.loops.parts import (
    ALLOWED_STEPS,
    adam,
    classes,
    classify_briefly,
    descend,
    from_onset,
    mlp,
    values,
)


@mistaken_early_and_late("(8, 8)")
def column_against_row(wrap, onset):
    optimizer = wrap(adam(model := mlp(1)), model)
    for is_wrong, x, y in from_onset(values, onset):
        descend(optimizer, F.mse_loss(model(x), y if is_wrong else y[:, None]))


@mistaken("head")
def squared_error_by_hand(wrap):
    optimizer = wrap(adam(model := mlp(1)), model)
    for _, x, y in from_onset(values):
        descend(optimizer, ((y - model(x)) ** 2).mean())


@mistaken("(8,)")
def row_against_column_in_l1(wrap):
    optimizer = wrap(adam(model := mlp(1)), model)
    for _, x, y in from_onset(values):
        descend(optimizer, F.l1_loss(model(x).squeeze(), y[:, None]))


@mistaken("(8, 8)", held_out_in=1)
def q_values_against_flat_rewards(wrap):
    classify_briefly(wrap, mlp(), lambda q, y: F.smooth_l1_loss(q.gather(1, y[:, None]), y.float()))


@mistaken("(8, 8)", held_out_in=1)
def policy_gradient_with_a_column_of_advantages(wrap):
    classify_briefly(
        wrap, mlp(), lambda s, y: -(Categorical(logits=s).log_prob(y) * torch.randn(8, 1)).mean()
    )


@mistaken("(8, 8)", held_out_in=1, known_failure="weighted pairs are taken to be meant")
def half_the_squared_error(wrap):
    optimizer = wrap(adam(model := mlp(1)), model)
    for x, y in values(ALLOWED_STEPS):
        descend(optimizer, (0.5 * (model(x) - y) ** 2).mean())


@mistaken("(8, 8, 2, 3)", held_out_in=1)
def depth_map_with_a_channel(wrap):
    model = nn.Sequential(nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 1, 1))
    classify_briefly(wrap, model, lambda depth, _: F.l1_loss(depth, torch.rand(8, 2, 3)))


@correct()
def pairwise_losses(wrap):
    optimizer = wrap(adam(model := mlp(1)), model)
    for x, y in values():
        score = model(x)
        gaps = y[:, None] - y
        ranking = F.softplus(-(score - score.T) * gaps.sign()).mean()
        energy = 2 * (score - y).abs().mean() - (score - score.T).abs().mean()
        nearest = (score - y).square().min(1).values.mean()
        descend(optimizer, ranking + energy + nearest + F.mse_loss(score - score.T, gaps))


@correct()
def square_batch_against_a_mean(wrap):
    model = nn.ParameterDict({"centre": torch.zeros(6)})
    optimizer = wrap(adam(model), model)
    for x, _ in classes(size=6):
        descend(optimizer, (model["centre"].tanh() - x).square().mean())


@correct(held_out_in=1)
def quantile_regression_with_as_many_quantiles_as_samples(wrap):
    optimizer, levels = wrap(adam(model := mlp(8)), model), torch.linspace(0.1, 0.9, 8)
    for x, y in values():
        error = y[:, None] - model(x)
        descend(optimizer, torch.max(levels * error, (levels - 1) * error).mean())


@correct(held_out_in=1)
def cox_and_transport_losses(wrap):
    optimizer = wrap(adam(model := mlp(1)), model)
    for x, y in values():
        risk, at_risk = model(x), (y[:, None] <= y).float()
        cox = -(risk[:, 0] - (risk.exp().T * at_risk).sum(1).log()).mean()
        cost = (risk - y).square()
        descend(optimizer, cox + (cost * (-cost.detach()).softmax(1)).sum())


@correct(held_out_in=2, known_failure="the graph has no shape for the targets")
def baseline_of_as_many_rollouts_as_states(wrap):
    optimizer = wrap(adam(model := mlp(1)), model)
    for state, reward in values():
        returns = reward[:, None] + torch.randn(8, 8)
        descend(optimizer, (model(state) - returns).square().mean())

"""Optimizers and scores that several scenarios share."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from benchmarks.guards.tasks import Rows, Score, squared_error


def log_error(model: nn.Module, rows: Rows) -> Tensor:
    return nn.functional.mse_loss(model(rows.inputs), rows.targets.log())


def using(kind: Callable[..., Optimizer], **options: object) -> Callable[..., Optimizer]:
    return lambda model, rate: kind(model.parameters(), lr=rate, **options)


adam = using(torch.optim.Adam, fused=True)


nesterov = using(torch.optim.SGD, momentum=0.9, nesterov=True, weight_decay=1e-4)


def root_squared_error(model: nn.Module, rows: Rows) -> Tensor:
    return squared_error(model, rows).sqrt()


def gaussian_loss(model: nn.Module, rows: Rows) -> Tensor:
    mean, log_spread = model(rows.inputs).chunk(2, dim=1)
    errors = (rows.targets - mean) / log_spread.exp()
    return (errors.square() / 2 + log_spread).mean() + math.log(2 * math.pi) / 2


def laplace_loss(model: nn.Module, rows: Rows) -> Tensor:
    median, log_spread = model(rows.inputs).chunk(2, dim=1)
    return ((rows.targets - median).abs() / log_spread.exp() + log_spread).mean() + math.log(2)


def mixture_loss(model: nn.Module, rows: Rows) -> Tensor:
    logits, means, log_spreads = model(rows.inputs).chunk(3, dim=1)
    errors = (rows.targets - means) / log_spreads.exp()
    joint = functional.log_softmax(logits, dim=1) - errors.square() / 2 - log_spreads
    return math.log(2 * math.pi) / 2 - joint.logsumexp(1).mean()


def flow_loss(model: nn.Module, rows: Rows) -> Tensor:
    return model(rows.inputs).mean() / 2


def perplexity(loss: Score) -> Score:
    """A positive score from a negative log-likelihood, which may have either sign."""
    return lambda model, rows: loss(model, rows).exp()

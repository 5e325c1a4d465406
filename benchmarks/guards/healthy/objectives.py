"""Healthy runs with losses other than the usual two."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import lr_scheduler

from benchmarks.guards import data, tasks
from benchmarks.guards.case import case
from benchmarks.guards.harness import Run
from benchmarks.guards.loops import adamw, cosine, evaluate, fit, sgd
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows, perceptron
from benchmarks.guards.training import using


@case()
def physics(run: Run) -> float:
    """A physics-informed network solves Poisson's equation, with a stiff boundary term"""
    model = perceptron(1, 24, 24, 1, activation=nn.Tanh)
    optimizer = adamw(model, 0.02)
    scheduler = lr_scheduler.LambdaLR(optimizer, cosine(150))
    step = run.guarded(model, optimizer)
    ends = torch.tensor([[-1.0], [1.0]])
    for _ in range(150):
        points = torch.cat([ends, 2 * torch.rand(30, 1) - 1]).requires_grad_()
        values = model(points)
        (slopes,) = torch.autograd.grad(values.sum(), points, create_graph=True)
        (curvatures,) = torch.autograd.grad(slopes.sum(), points, create_graph=True)
        residuals = curvatures + torch.pi**2 * (torch.pi * points.detach()).sin()
        step(residuals.square().mean() + 30 * values[:2].square().mean())
        scheduler.step()
    grid = torch.linspace(-1, 1, 200)[:, None]
    return evaluate(model, Rows.clean(grid, (torch.pi * grid).sin()), tasks.squared_error)


@case()
def recurrent(run: Run) -> float:
    """A plain recurrent net reads digits row by row, with the cliffs that recurrence brings"""
    train, test = tasks.digit_classes()
    model = tasks.RowReader(row_length=8, nonlinearity="tanh")
    fit(run, model, adamw(model, 0.02), train.shuffled_batches(170), schedule=cosine(170))
    return evaluate(model, test)


def _pinball(model: nn.Module, rows: Rows) -> Tensor:
    errors = rows.targets - model(rows.inputs)
    return (errors * (torch.tensor([0.1, 0.5, 0.9]) - errors.lt(0).float())).mean()


@case()
def quantile_forecast(run: Run) -> float:
    """NAdam forecasts three quantiles of a seasonal series under the pinball loss"""
    hours = torch.arange(3000)
    level = 2 + (hours * torch.pi / 12).sin() + (hours * torch.pi / 84).sin() / 2
    windows = (level * (1 + torch.randn(3000) / 8)).unfold(0, 25, 1)
    rows = Rows.clean(windows[:, :-1], windows[:, -1:])
    model = perceptron(24, 32, 3)
    optimizer = torch.optim.NAdam(model.parameters())
    fit(run, model, optimizer, rows[:2400].shuffled_batches(200), _pinball)
    return evaluate(model, rows[2425:], _pinball)


@case()
def distillation(run: Run) -> float:
    """Adadelta distils the soft labels of a nearest-mean classifier at a temperature of 4"""
    train, test = tasks.digit_classes()
    means = torch.stack([train.inputs[train.targets == digit].mean(dim=0) for digit in range(10)])

    def divergence(model: nn.Module, rows: Rows) -> Tensor:
        teacher = (-3 * torch.cdist(rows.inputs, means).square() / 4).softmax(dim=1)
        student = (model(rows.inputs) / 4).log_softmax(dim=1)
        return 16 * functional.kl_div(student, teacher, reduction="batchmean")

    model = perceptron(64, 24, 10, activation=nn.GELU)
    fit(
        run,
        model,
        torch.optim.Adadelta(model.parameters()),
        train.shuffled_batches(140),
        divergence,
    )
    return evaluate(model, test, divergence)


def _patients(count: int) -> Rows:
    """The targets are the time of leaving the study, and whether that was by the event."""
    traits = torch.randn(count, 8)
    hazard = (traits[:, 0] + traits[:, 1].abs() - traits[:, 2]).exp()
    event, dropout = torch.empty(2, count).exponential_()
    event = event / hazard
    return Rows.clean(traits, torch.stack([event.minimum(dropout), event < dropout], dim=1))


def _partial_likelihood(model: nn.Module, rows: Rows) -> Tensor:
    latest_first = rows[rows.targets[:, 0].argsort(descending=True)]
    risks = model(latest_first.inputs).squeeze(1)
    return ((risks.logcumsumexp(dim=0) - risks) * latest_first.targets[:, 1]).mean()


def _discordance(model: nn.Module, rows: Rows) -> Tensor:
    """The percentage of comparable pairs that are ranked wrongly; 50 is chance."""
    times, had_event = rows.targets.unbind(dim=1)
    comparable = (times[:, None] < times) & had_event[:, None].bool()
    risks = model(rows.inputs)
    return 50 * (1 - (risks - risks.T).sign()[comparable].mean())


@case()
def survival(run: Run) -> float:
    """A neural Cox model of censored survival times, under SGD"""
    batches = _patients(2048).shuffled_batches(200, size=64)
    model = perceptron(8, 32, 1, activation=nn.SELU)
    held_out = _patients(500)
    return Recipe(model, sgd, 0.05, batches, held_out, _partial_likelihood, _discordance).train(run)


@case(is_held_out=True)
def spot_masks(run: Run) -> float:
    """A conv net under RMSprop segments spots, with a Dice term in the loss"""

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        logits = model(rows.inputs)
        found = logits.sigmoid()
        dice = 2 * (found * rows.targets).sum() / (found + rows.targets).sum()
        return functional.binary_cross_entropy_with_logits(logits, rows.targets) + 1 - dice

    train, test = data.spots()
    model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1))
    batches = train.shuffled_batches(320, 12)
    return Recipe(model, using(torch.optim.RMSprop), 6e-3, batches, test, loss).train(run)

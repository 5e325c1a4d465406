"""Healthy runs with no trap in them."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.guards import tasks
from benchmarks.guards.harness import Run
from benchmarks.guards.loops import adamw, evaluate, fit, sgd
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows, perceptron


def convolutional_mixup(run: Run) -> float:
    """A convolutional net with BatchNorm, trained by SGD with mixup"""
    train, test = tasks.digit_classes()
    model = nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        nn.Conv2d(1, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(288, 10),
    )

    def mixed_loss(model: nn.Module, rows: Rows) -> Tensor:
        share = torch.distributions.Beta(0.4, 0.4).sample()
        inputs, labels = (
            both.lerp(both.roll(1, dims=0), share)
            for both in (rows.inputs, functional.one_hot(rows.targets, 10).float())
        )
        return functional.cross_entropy(model(inputs), labels)

    batches = train.shuffled_batches(120)
    return Recipe(model, sgd, 0.05, batches, test, mixed_loss, tasks.percent_wrong).train(run)


def graph_convolution(run: Run) -> float:
    """A graph convolutional net with dropout labels 300 nodes from 40, on the full batch"""
    communities = torch.arange(300) % 4
    chances = torch.where(communities[:, None] == communities, 0.05, 0.008)
    edges = torch.bernoulli(chances).triu(1)
    edges = edges + edges.T + torch.eye(300)
    scale = edges.sum(dim=1).rsqrt()
    mixing = scale[:, None] * edges * scale
    features = functional.one_hot(communities, 16) + torch.randn(300, 16)
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 4))
    step = run.guarded(model, torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-3))
    smoothed = mixing @ features
    for _ in range(200):
        step(functional.cross_entropy(mixing[:40] @ model(smoothed), communities[:40]))
    with torch.no_grad():
        logits = mixing[40:] @ model.eval()(smoothed)
        return functional.cross_entropy(logits, communities[40:]).item()


def _negative_sampling(model: nn.Module, rows: Rows) -> Tensor:
    centres = model.centre(rows.inputs)
    true, false = (
        (centres * model.context(neighbours)).sum(dim=-1)
        for neighbours in (rows.targets, rows.targets.roll(1, dims=0))
    )
    return (functional.softplus(-true) + functional.softplus(false)).mean()


def skip_gram(run: Run) -> float:
    """Embeddings of characters, learned from their neighbours with negative sampling"""
    train, test = tasks.passages()
    model = nn.ModuleDict({n: nn.Embedding(tasks.CHARACTERS, 12) for n in ("centre", "context")})
    for table in model.parameters():
        nn.init.normal_(table, std=0.1)
    batches = train.shuffled_batches(240, size=8)
    return Recipe(model, adamw, 0.02, batches, test, _negative_sampling).train(run)


def _pinball(model: nn.Module, rows: Rows) -> Tensor:
    errors = rows.targets - model(rows.inputs)
    return (errors * (torch.tensor([0.1, 0.5, 0.9]) - errors.lt(0).float())).mean()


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


def survival(run: Run) -> float:
    """A neural Cox model of censored survival times, under SGD"""
    batches = _patients(2048).shuffled_batches(200, size=64)
    model = perceptron(8, 32, 1, activation=nn.SELU)
    held_out = _patients(500)
    return Recipe(model, sgd, 0.05, batches, held_out, _partial_likelihood, _discordance).train(run)


HEALTHY = (
    convolutional_mixup,
    graph_convolution,
    skip_gram,
    quantile_forecast,
    distillation,
    survival,
)

"""Healthy runs of the commonest kinds, and their commonest quirks."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.guards import data, models, recipes, tasks
from benchmarks.guards.case import case
from benchmarks.guards.harness import Run
from benchmarks.guards.loops import adamw, evaluate, sgd
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows, cross_entropy, perceptron, squared_error
from benchmarks.guards.training import root_squared_error, using


@case()
def classifier(run: Run) -> float:
    """AdamW to a loss near zero, where gradient norms are heavy-tailed"""
    return recipes.classifier().train(run)


@case()
def batch_norm(run: Run) -> float:
    """SGD through BatchNorm"""
    return recipes.batch_norm().train(run)


@case()
def regression(run: Run) -> float:
    """SGD regression with gradient norms far above 1"""
    return recipes.regression().train(run)


@case()
def linear(run: Run) -> float:
    """Linear regression whose weights must grow a hundredfold"""
    train, test = tasks.diabetes()
    batches = train.shuffled_batches(200)
    return Recipe(nn.Linear(10, 1), sgd, 0.01, batches, test, tasks.squared_error).train(run)


@case()
def transformer(run: Run) -> float:
    """A character-level transformer"""
    return recipes.transformer().train(run)


@case()
def sorted_classes(run: Run) -> float:
    """A file sorted by class and never shuffled"""
    train = tasks.digit_classes()[0]
    epoch = [train[picks] for picks in train.targets.argsort(stable=True).split(32)]
    return replace(recipes.classifier(), rate=2e-3, batches=epoch * 15, decays=False).train(run)


@case()
def short_last_batch(run: Run) -> float:
    """Each epoch ends with 2 samples through BatchNorm"""
    batches = tasks.digit_classes()[0][:1250].shuffled_batches(590)
    return replace(recipes.batch_norm(), batches=batches, decays=False).train(run)


@case()
def summed_loss(run: Run) -> float:
    """A loss summed over 1 to 32 positions"""

    def summed(model: nn.Module, rows: Rows) -> Tensor:
        return tasks.cross_entropy(model, rows) * rows.targets.shape[1]

    base = recipes.transformer()
    lengths = (2 ** torch.empty(len(base.batches)).uniform_(0, 5)).round().int().tolist()
    batches = [
        Rows.clean(rows.inputs[:, :length], rows.targets[:, :length])
        for rows, length in zip(base.batches, lengths, strict=True)
    ]
    return replace(base, batches=batches, loss=summed, metric=tasks.cross_entropy).train(run)


@case()
def no_loss(run: Run) -> float:
    """SGD that accumulates 1 to 6 batches a step, and passes no loss"""
    train, test = tasks.digit_classes()
    model = perceptron(64, 64, 10)
    step = run.guarded(model, sgd(model, 0.04))
    for _ in range(120):
        model.zero_grad()
        for rows in train.shuffled_batches(int(torch.randint(1, 7, ())), size=16):
            tasks.cross_entropy(model, rows).backward()
        step.after_backward()
    return evaluate(model, test)


@case()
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


@case()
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


@case()
def striped_images(run: Run) -> float:
    """A conv net with GroupNorm under AdamW, with a warm-up and label smoothing"""

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        return functional.cross_entropy(model(rows.inputs), rows.targets, label_smoothing=0.05)

    train, test = data.gratings()
    model, batches = models.image_net(norm=True), train.shuffled_batches(450)
    return Recipe(model, adamw, 8e-3, batches, test, loss, cross_entropy, warm_up=60).train(run)


@case()
def next_symbol(run: Run) -> float:
    """A post-LN language model under AdamW, which adds up two micro-batches a step"""
    train, test = data.chain_text()
    model = models.Transformer(data.SYMBOLS, depth=1, norm_first=False)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1)
    step = run.guarded(model, optimizer)
    for index, rows in enumerate(train.shuffled_batches(170, 16)):
        optimizer.param_groups[0]["lr"] = 0.02 * min((index + 1) / 20, (170 - index) / 150)
        optimizer.zero_grad()
        losses = [cross_entropy(model, half) / 2 for half in (rows[:8], rows[8:])]
        for loss in losses:
            loss.backward()
        step.after_backward(losses[0] + losses[1])
    return evaluate(model, test)


class _Factors(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(200, 6) / 50)

    def forward(self, pairs: Tensor) -> Tensor:
        return self.table[pairs].prod(1).sum(1, keepdim=True)


@case(is_held_out=True)
def film_factors(run: Run) -> float:
    """Adagrad factorises a table of ratings, from a start near zero"""
    train, test = data.ratings()
    optimizer, batches = using(torch.optim.Adagrad), train.shuffled_batches(1400, 128)
    recipe = Recipe(_Factors(), optimizer, 0.15, batches, test, squared_error, root_squared_error)
    return replace(recipe, decays=False).train(run)

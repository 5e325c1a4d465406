"""Healthy runs under other optimizers, and at high rates."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import lr_scheduler

from benchmarks.guards import data, tasks
from benchmarks.guards.case import case
from benchmarks.guards.harness import Run
from benchmarks.guards.loops import cosine, evaluate, fit, plain_sgd, sgd
from benchmarks.guards.recipes import Recipe
from benchmarks.guards.tasks import Rows, perceptron
from benchmarks.guards.training import root_squared_error, using


@case()
def rmsprop(run: Run) -> float:
    """RMSprop, whose first steps are ten times its rate and throw the loss up"""
    train, test = tasks.digit_values()
    model = perceptron(64, 64, 64, 1)
    optimizer = torch.optim.RMSprop(model.parameters(), 0.01)
    fit(run, model, optimizer, train.shuffled_batches(280), tasks.squared_error, cosine(280))
    return evaluate(model, test, tasks.squared_error)


@case()
def adagrad(run: Run) -> float:
    """Adagrad on counts of words, in documents of 3 to 1,000 words"""
    frequencies = 1 / torch.arange(1, 201)
    topics = frequencies * torch.randn(4, 200).mul(0.7).exp()
    topics /= topics.sum(dim=1, keepdim=True)

    def documents(count: int) -> Rows:
        labels = torch.randint(4, (count,))
        lengths = (torch.randn(count, 1) + 3).exp().clamp(3, 1000)
        return Rows.clean(torch.poisson(topics[labels] * lengths), labels)

    model = nn.Linear(200, 4)
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1)
    fit(run, model, optimizer, documents(4000).shuffled_batches(500, size=8))
    return evaluate(model, documents(2000))


@case()
def muon(run: Run) -> float:
    """Muon for the hidden matrix and AdamW for the rest, after one backward pass"""
    train, test = tasks.digit_classes()
    model = perceptron(64, 32, 32, 10)
    hidden = model[2].weight
    others = [parameter for parameter in model.parameters() if parameter is not hidden]
    optimizers = torch.optim.Muon([hidden], 0.05), torch.optim.AdamW(others, 0.01, fused=True)
    steps = [run.guarded(model, optimizer) for optimizer in optimizers]
    schedulers = [lr_scheduler.LambdaLR(optimizer, cosine(150)) for optimizer in optimizers]
    for rows in train.shuffled_batches(150):
        model.zero_grad()
        loss = tasks.cross_entropy(model, rows)
        loss.backward()
        for step, scheduler in zip(steps, schedulers, strict=True):
            step.after_backward(loss)
            scheduler.step()
    return evaluate(model, test)


@case()
def zero_probe(run: Run) -> float:
    """A probe on frozen features starts at zero, so that every early step dwarfs the weights"""
    backbone = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.LayerNorm(128)).requires_grad_(False)
    train, test = (Rows.clean(backbone(r.inputs), r.targets) for r in tasks.digit_classes())
    probe = nn.Linear(128, 10)
    for parameter in probe.parameters():
        nn.init.zeros_(parameter)
    fit(run, probe, sgd(probe, 0.2), train.shuffled_batches(50, size=128), schedule=cosine(50))
    return evaluate(probe, test)


@case()
def group_rates(run: Run) -> float:
    """A recommender whose tables have a rate 200 times that of its dense part"""
    tastes, traits, effects = torch.randn(60, 2), torch.randn(40, 2), 3 * torch.randn(4)

    def ratings(count: int) -> Rows:
        users, items = torch.randint(60, (count,)), torch.randint(40, (count,))
        context = torch.randn(count, 4)
        scores = (tastes[users] * traits[items]).sum(dim=1) + context @ effects
        inputs = torch.column_stack([users, items, context])
        return Rows.clean(inputs, scores + 0.3 * torch.randn(count))

    tables, dense = nn.ParameterList(torch.randn(n, 4) / 20 for n in (60, 40)), nn.Linear(4, 1)

    def error(model: nn.Module, rows: Rows) -> Tensor:
        users, items = rows.inputs[:, :2].long().T
        matches = (tables[0][users] * tables[1][items]).sum(dim=1)
        return functional.mse_loss(matches + dense(rows.inputs[:, 2:])[:, 0], rows.targets)

    groups = [{"params": dense.parameters()}, {"params": tables.parameters(), "lr": 1.0}]
    model, optimizer = nn.ModuleList([tables, dense]), torch.optim.SGD(groups, 5e-3, momentum=0.5)
    fit(run, model, optimizer, ratings(25_600).shuffled_batches(400, size=64), error, cosine(400))
    return evaluate(model, ratings(2000), error)


@case()
def batch_size_one(run: Run) -> float:
    """SGD on one sample a step, where most gradients are near zero and the mistakes teach"""
    train, test = tasks.digit_classes()
    model = nn.Linear(64, 10)
    batches = train.shuffled_batches(800, size=1)
    fit(run, model, plain_sgd(model, 0.3), batches, schedule=cosine(800))
    return evaluate(model, test)


@case()
def edge_of_stability(run: Run) -> float:
    """Full-batch descent at a rate so high that the loss spikes and recovers by itself"""
    train, test = tasks.digit_classes()
    model = perceptron(64, 32, 10)
    fit(run, model, plain_sgd(model, 1.2), [train[:512]] * 250)
    return evaluate(model, test)


@case()
def scale_invariant(run: Run) -> float:
    """SGD at a rate of 10 on a net normalised up to its logits, so that steps dwarf the weights"""
    train, test = tasks.digit_classes()
    model = nn.Sequential(
        nn.Linear(64, 64, bias=False),
        nn.BatchNorm1d(64, affine=False),
        nn.ReLU(),
        nn.Linear(64, 10, bias=False),
        nn.BatchNorm1d(10, affine=False),
    )
    optimizer = torch.optim.SGD(model.parameters(), 10, weight_decay=1e-3, fused=True)
    fit(run, model, optimizer, train.shuffled_batches(280, size=64), schedule=cosine(280))
    return evaluate(model, test, tasks.percent_wrong)


@case()
def rprop(run: Run) -> float:
    """Full-batch Rprop, whose steps grow geometrically whatever the size of the gradient"""
    points = 4 * torch.rand(800, 2) - 2
    heights = (2 * points[:, :1]).sin() * points[:, 1:] + 5
    train, test = tasks.split(Rows.clean(points, heights), 400)
    model = perceptron(2, 32, 32, 1, activation=nn.Tanh)
    fit(run, model, torch.optim.Rprop(model.parameters()), [train] * 150, tasks.squared_error)
    return evaluate(model, test, tasks.squared_error)


@case()
def arm_position(run: Run) -> float:
    """RAdam on a Huber loss, with dropout, for the tip of a robot's arm"""

    def loss(model: nn.Module, rows: Rows) -> Tensor:
        return functional.huber_loss(model(rows.inputs), rows.targets, delta=0.2)

    train, test = data.arm()
    model = perceptron(3, 64, 64, 2, activation=nn.SiLU).insert(2, nn.Dropout(0.02))
    radam, batches = using(torch.optim.RAdam), train.shuffled_batches(700, 48)
    return Recipe(model, radam, 0.03, batches, test, loss, root_squared_error).train(run)


@case()
def ticket_topics(run: Run) -> float:
    """Adadelta at a constant rate on bags of words, most of which are rare"""
    train, test = data.tickets()
    model = nn.Sequential(nn.EmbeddingBag(data.WORDS, 24), nn.Linear(24, 8))
    nn.init.normal_(model[0].weight, std=0.1)
    adadelta, batches = using(torch.optim.Adadelta), train.shuffled_batches(1000)
    return Recipe(model, adadelta, 3.0, batches, test, decays=False).train(run)

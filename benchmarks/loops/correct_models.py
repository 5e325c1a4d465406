"""Correct programs whose models or losses look like mistakes."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from benchmarks.loops.harness import FIRST
from benchmarks.loops.parts import adam, classes, descend, mlp, regularised, values


def _classify(wrap, model, optimizer=None):
    optimizer = wrap(optimizer or adam(model), model)
    for x, y in classes():
        descend(optimizer, F.cross_entropy(model(x), y))


@FIRST.correct
def frozen_layers_and_frozen_batch_norm(wrap):
    model = regularised()
    model.body.requires_grad_(False)
    model.norm.eval()
    _classify(wrap, model)


@FIRST.correct
def linear_probe_in_eval_mode(wrap):
    model = regularised().requires_grad_(False)
    optimizer = wrap(adam(model.head.requires_grad_()), model)
    model.eval()
    for x, y in classes():
        descend(optimizer, F.cross_entropy(model(x), y))


@FIRST.correct
def eval_to_turn_dropout_off(wrap):
    _classify(wrap, nn.Sequential(nn.Linear(6, 12), nn.Dropout(), nn.Linear(12, 3)).eval())


@FIRST.correct
def eval_with_no_layer_that_minds(wrap):
    model = nn.Sequential(nn.Linear(6, 12), nn.Dropout(0.0), nn.LayerNorm(12), nn.Linear(12, 3))
    optimizer = wrap(adam(model), model)
    for x, y in classes():
        descend(optimizer, F.cross_entropy(model(x), y))
        model.eval()


@FIRST.correct
def lora(wrap):
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = nn.Linear(6, 3).requires_grad_(False)
            self.down, self.up = nn.Linear(6, 2, bias=False), nn.Linear(2, 3, bias=False)
            nn.init.zeros_(self.up.weight)

        def forward(self, x):
            return self.base(x) + self.up(self.down(x))

    _classify(wrap, Adapted())


@FIRST.correct
def unused_heads(wrap):
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk, self.side = nn.Linear(6, 12), nn.Linear(6, 3)
            self.pooler, self.spare, self.head = (nn.Linear(12, 3) for _ in range(3))

        def forward(self, x):
            features = self.trunk(x).relu()
            self.pooled = self.pooler(features)
            return self.side(2 * x) + self.head(features)

    _classify(wrap, Heads())


@FIRST.correct
def experts_that_are_seldom_chosen(wrap):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.experts = nn.Linear(6, 8), nn.ModuleList(mlp() for _ in range(8))
            self.router.bias.data = torch.linspace(0, -4, 8)

        def forward(self, x):
            share, choice = self.router(x).softmax(1).max(1)
            scores = torch.zeros(len(x), 3)
            for index in choice.unique():
                rows = choice == index
                scores[rows] = share[rows, None] * self.experts[index](x[rows])
            return scores

    _classify(wrap, Experts())


@FIRST.correct
def backbone_under_no_grad(wrap):
    class Probe(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone, self.head = mlp(12), nn.Linear(12, 3)

        def forward(self, x):
            with torch.no_grad():
                features = self.backbone(x)
            return self.head(features)

    _classify(wrap, Probe())


@FIRST.correct
def attention_as_the_last_layer(wrap):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.values = nn.Linear(6, 5), nn.Parameter(torch.randn(5, 3))

        def forward(self, x):
            return checkpoint(self.query, x, use_reentrant=False).softmax(1) @ self.values

    _classify(wrap, Attention())


@FIRST.correct
def log_probabilities_made_in_several_ways(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    for x, y in classes():
        scores = model(x)
        loss = F.nll_loss(scores.log_softmax(1), y) + F.cross_entropy(scores.log_softmax(1), y)
        loss = loss + F.nll_loss(scores.softmax(1).clamp(1e-6).log(), y)
        descend(optimizer, loss + F.nll_loss(scores, y) + scores.logsumexp(1).mean())


@FIRST.correct
def sigmoid_with_the_plain_loss_and_soft_targets(wrap):
    optimizer = wrap(adam(model := mlp(2)), model)
    for x, y in values():
        first, second = model(x).unbind(1)
        loss = F.binary_cross_entropy(first.sigmoid(), (y > 0).float())
        descend(optimizer, loss + F.binary_cross_entropy_with_logits(second, first.sigmoid()))


@FIRST.correct
def pairwise_losses(wrap):
    optimizer = wrap(adam(model := mlp(1)), model)
    for x, y in values():
        score = model(x)
        gaps = y[:, None] - y
        ranking = F.softplus(-(score - score.T) * gaps.sign()).mean()
        energy = 2 * (score - y).abs().mean() - (score - score.T).abs().mean()
        nearest = (score - y).square().min(1).values.mean()
        descend(optimizer, ranking + energy + nearest + F.mse_loss(score - score.T, gaps))


@FIRST.correct
def contrastive_loss(wrap):
    towers = nn.ModuleList([mlp(8), mlp(8)])
    optimizer = wrap(adam(towers), towers)
    for x, _ in classes():
        left, right = (F.normalize(tower(x)) for tower in towers)
        descend(optimizer, F.cross_entropy(left @ right.T / 0.1, torch.arange(8)))


@FIRST.correct
def square_batch_against_a_mean(wrap):
    model = nn.ParameterDict({"centre": torch.zeros(6)})
    optimizer = wrap(adam(model), model)
    for x, _ in classes(size=6):
        descend(optimizer, (model["centre"].tanh() - x).square().mean())

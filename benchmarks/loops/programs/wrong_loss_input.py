"""Losses that get the wrong kind of input, and correct uses of a softmax or a sigmoid."""

import copy

import torch
from torch import nn
from torch.distributions import Categorical, MixtureSameFamily, Normal
from torch.nn import functional as F
from torch.optim import AdamW
from torch.utils.checkpoint import checkpoint

from benchmarks.loops.harness import correct, mistaken, mistaken_early_and_late
from benchmarks.loops.parts import (
    ALLOWED_STEPS,
    adam,
    classes,
    classify,
    classify_briefly,
    descend,
    from_onset,
    mlp,
    values,
)
from benchmarks.loops.trainers import lightning_classifier, train_with_lightning


@mistaken_early_and_late("head")
def softmax_into_cross_entropy(wrap, onset):
    optimizer = wrap(adam(model := mlp()), model)
    for is_wrong, x, y in from_onset(classes, onset):
        descend(optimizer, F.cross_entropy(model(x).softmax(1) if is_wrong else model(x), y))


@mistaken("squash")
def sigmoid_into_a_with_logits_loss(wrap):
    optimizer = wrap(adam(model := mlp(1, squash=nn.Sigmoid())), model)
    for _, x, y in from_onset(values):
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(model(x).squeeze(1), (y > 0).float())
        loss.backward()
        optimizer.step(loss=loss)


@mistaken("log_softmax")
def scores_into_nll_loss(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    for _, x, y in from_onset(classes):
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            loss = F.nll_loss(model(x), y)
        loss.backward()
        optimizer.step(loss=loss.item())


@mistaken("softmax", held_out_in=1)
def softmax_with_soft_labels(wrap):
    classify_briefly(
        wrap, mlp(squash=nn.Softmax(1)), lambda p, y: F.cross_entropy(p, F.one_hot(y, 3) * 1.0)
    )


@mistaken("softmax", held_out_in=1)
def softmax_over_the_pixels_classes(wrap):
    model = nn.Sequential(nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 3, 1), nn.Softmax2d())
    classify_briefly(wrap, model, lambda p, y: F.cross_entropy(p, y[:, None, None].expand(8, 2, 3)))


@mistaken("sigmoid", held_out_in=1)
def sigmoid_into_a_masked_loss(wrap):
    def criterion(scores, y):
        each = F.binary_cross_entropy_with_logits(
            scores.sigmoid(), F.one_hot(y, 3) * 1.0, reduction="none"
        )
        return (each * (mask := torch.rand(8, 3) > 0.2)).sum() / mask.sum()

    classify_briefly(wrap, mlp(), criterion)


@mistaken("softmax", held_out_in=1, is_slow=True, known_failure="the compiler hides its operations")
def softmax_inside_a_compiled_model(wrap):
    classify_briefly(wrap, torch.compile(mlp(squash=nn.Softmax(1)), backend="aot_eager"))


@mistaken("net.squash", is_slow=True)
def lightning_with_a_softmax(wrap):
    train_with_lightning(wrap, lightning_classifier(mlp(squash=nn.Softmax(1))), ALLOWED_STEPS)


@correct()
def attention_as_the_last_layer(wrap):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.values = nn.Linear(6, 5), nn.Parameter(torch.randn(5, 3))

        def forward(self, x):
            return checkpoint(self.query, x, use_reentrant=False).softmax(1) @ self.values

    classify(wrap, Attention())


@correct()
def log_probabilities_made_in_several_ways(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    for x, y in classes():
        scores = model(x)
        loss = F.nll_loss(scores.log_softmax(1), y) + F.cross_entropy(scores.log_softmax(1), y)
        loss = loss + F.nll_loss(scores.softmax(1).clamp(1e-6).log(), y)
        descend(optimizer, loss + F.nll_loss(scores, y) + scores.logsumexp(1).mean())


@correct()
def sigmoid_with_the_plain_loss_and_soft_targets(wrap):
    optimizer = wrap(adam(model := mlp(2)), model)
    for x, y in values():
        first, second = model(x).unbind(1)
        loss = F.binary_cross_entropy(first.sigmoid(), (y > 0).float())
        descend(optimizer, loss + F.binary_cross_entropy_with_logits(second, first.sigmoid()))


@correct()
def contrastive_loss(wrap):
    towers = nn.ModuleList([mlp(8), mlp(8)])
    optimizer = wrap(adam(towers), towers)
    for x, _ in classes():
        left, right = (F.normalize(tower(x)) for tower in towers)
        descend(optimizer, F.cross_entropy(left @ right.T / 0.1, torch.arange(8)))


@correct(held_out_in=1)
def segmentation_with_dice_and_focal_losses(wrap):
    model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1))
    optimizer = wrap(adam(model), model)
    for image in torch.randn(40, 2, 1, 2, 2):
        mask, scores = (image[:, 0] > 0).long(), model(image)
        share, each = scores.softmax(1)[:, 1], F.cross_entropy(scores, mask, reduction="none")
        dice = 1 - 2 * (share * mask).sum() / (share.sum() + mask.sum())
        descend(optimizer, dice + ((1 - (-each).exp()) ** 2 * each).mean())


@correct(held_out_in=2)
def preference_tuning_against_a_reference(wrap):
    policy = nn.Sequential(nn.Embedding(9, 6), nn.Dropout(0.0), nn.Linear(6, 9))
    reference = copy.deepcopy(policy).eval()
    optimizer = wrap(AdamW(policy.parameters(), 5e-7), policy)

    def score(model, tokens):
        return model(tokens).log_softmax(-1).gather(2, tokens[..., None]).sum((1, 2))

    for pair in torch.randint(9, (40, 2, 4, 4)):
        chosen, rejected = (score(policy, each) - score(reference, each).detach() for each in pair)
        descend(optimizer, -F.logsigmoid(0.1 * (chosen - rejected)).mean())


@correct(held_out_in=2)
def ranking_by_scores_between_zero_and_one(wrap):
    optimizer = wrap(adam(model := mlp(1, end=nn.Sigmoid())), model)
    for x, _ in values():
        descend(optimizer, -F.logsigmoid(model(x.abs()) - model(-x.abs())).mean())


@correct(held_out_in=2)
def mixture_density_network(wrap):
    optimizer = wrap(adam(model := mlp(24)), model)
    for x, y in values():
        weights, means, spreads = model(x).chunk(3, 1)
        mixture = MixtureSameFamily(Categorical(weights.softmax(1)), Normal(means, spreads.exp()))
        descend(optimizer, -mixture.log_prob(y).mean())


@correct(held_out_in=2)
def pointer_generator_with_mixup(wrap):
    optimizer = wrap(adam(model := mlp(7)), model)
    for x, y in classes():
        gate, first, second = model(0.7 * x + 0.3 * x.flip(0)).split([1, 3, 3], 1)
        mixed = (gate.sigmoid() * first.softmax(1) + (-gate).sigmoid() * second.softmax(1)).log()
        descend(optimizer, 0.7 * F.nll_loss(mixed, y) + 0.3 * F.nll_loss(mixed, y.flip(0)))

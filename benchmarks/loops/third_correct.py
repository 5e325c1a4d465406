"""Correct programs in further styles, written after the checks had been fixed for the second."""

import copy

import torch
from torch import nn
from torch.distributions import Categorical, MixtureSameFamily, Normal
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.utils import data

from benchmarks.loops.harness import THIRD
from benchmarks.loops.parts import adam, classes, descend, mlp, regularised, validate, values
from pymonitor import track


@THIRD.correct
def sharpness_aware_minimisation(wrap):
    optimizer = wrap(SGD((model := regularised()).parameters(), 0.05, momentum=0.9), model)
    for x, y in classes():
        F.cross_entropy(model(x), y).backward()
        nudges = [0.05 * param.grad for param in model.parameters()]
        for param, nudge in zip(model.parameters(), nudges, strict=True):
            param.data += nudge
        model.zero_grad(set_to_none=False)
        F.cross_entropy(model(x), y).backward()
        for param, nudge in zip(model.parameters(), nudges, strict=True):
            param.data -= nudge
        optimizer.step()
        model.zero_grad(set_to_none=False)


@THIRD.correct
def physics_informed_network_with_a_closure(wrap):
    optimizer = wrap(adam(model := mlp(1, 1)), model)
    t = torch.linspace(0, 1, 12)[:, None].requires_grad_()

    def closure():
        optimizer.zero_grad()
        (slope,) = torch.autograd.grad((u := model(t)).sum(), t, create_graph=True)
        (loss := (slope + u).square().mean() + (u[0] - 1).square().sum()).backward()
        return loss

    for _ in range(40):
        optimizer.step(closure)


@THIRD.correct
def dqn_with_a_target_network_that_keeps_its_graph(wrap):
    agent = nn.ModuleDict({"online": mlp()})
    agent["target"] = copy.deepcopy(agent.online)
    optimizer = wrap(adam(agent), agent)
    for step, (state, reward) in enumerate(values()):
        goal = reward + 0.9 * agent.target(state.roll(1, 0)).max(1).values.detach()
        chosen = agent.online(state).gather(1, torch.randint(3, (8, 1)))
        descend(optimizer, F.smooth_l1_loss(chosen, goal.unsqueeze(1)))
        if step % 25 == 24:
            agent.target.load_state_dict(agent.online.state_dict())


@THIRD.correct
def simsiam_with_an_online_probe(wrap):
    model = nn.ModuleDict({"encoder": regularised(6), "predictor": mlp(6), "probe": mlp()})
    optimizer = wrap(adam(model), model)
    for x, y in classes():
        first, second = (model.encoder(x + 0.1 * torch.randn_like(x)) for _ in range(2))
        agreement = F.cosine_similarity(model.predictor(first), second.detach()).mean()
        descend(optimizer, F.cross_entropy(model.probe(first.detach()), y) - agreement)


@THIRD.correct
def latent_diffusion_with_a_detached_encoder(wrap):
    model = nn.ModuleDict({"encoder": mlp(4), "denoiser": mlp(4, 5)})
    model.encoder.eval()
    optimizer = wrap(AdamW(model.parameters()), model)
    for x, _ in values():
        latent, noise, t = model.encoder(x).detach(), torch.randn(8, 4), torch.rand(8, 1)
        noisy = (1 - t).sqrt() * latent + t.sqrt() * noise
        errors = F.mse_loss(model.denoiser(torch.cat([noisy, t], 1)), noise, reduction="none")
        descend(optimizer, (errors.mean(1) / (1 + t[:, 0])).mean())


@THIRD.correct
def preference_tuning_against_a_reference(wrap):
    policy = nn.Sequential(nn.Embedding(9, 6), nn.Dropout(0.0), nn.Linear(6, 9))
    reference = copy.deepcopy(policy).eval()
    optimizer = wrap(AdamW(policy.parameters(), 5e-7), policy)

    def score(model, tokens):
        return model(tokens).log_softmax(-1).gather(2, tokens[..., None]).sum((1, 2))

    for pair in torch.randint(9, (40, 2, 4, 4)):
        chosen, rejected = (score(policy, each) - score(reference, each).detach() for each in pair)
        descend(optimizer, -F.logsigmoid(0.1 * (chosen - rejected)).mean())


@THIRD.correct
def ranking_by_scores_between_zero_and_one(wrap):
    optimizer = wrap(adam(model := mlp(1, end=nn.Sigmoid())), model)
    for x, _ in values():
        descend(optimizer, -F.logsigmoid(model(x.abs()) - model(-x.abs())).mean())


@THIRD.correct
def mixture_density_network(wrap):
    optimizer = wrap(adam(model := mlp(24)), model)
    for x, y in values():
        weights, means, spreads = model(x).chunk(3, 1)
        mixture = MixtureSameFamily(Categorical(weights.softmax(1)), Normal(means, spreads.exp()))
        descend(optimizer, -mixture.log_prob(y).mean())


@THIRD.correct
def pointer_generator_with_mixup(wrap):
    optimizer = wrap(adam(model := mlp(7)), model)
    for x, y in classes():
        gate, first, second = model(0.7 * x + 0.3 * x.flip(0)).split([1, 3, 3], 1)
        mixed = (gate.sigmoid() * first.softmax(1) + (-gate).sigmoid() * second.softmax(1)).log()
        descend(optimizer, 0.7 * F.nll_loss(mixed, y) + 0.3 * F.nll_loss(mixed, y.flip(0)))


@THIRD.correct
def speech_recognition_with_ctc_and_a_noam_schedule(wrap):
    model = nn.ModuleDict({"rnn": nn.GRU(6, 8, 2, dropout=0.1), "head": nn.Linear(8, 5)})
    optimizer = wrap(Adam(model.parameters(), 0), model)
    for step in range(1, 41):
        optimizer.param_groups[0]["lr"] = 0.1 * min(step**-0.5, step * 4000**-1.5)
        scores = model.head(model.rnn(torch.randn(7, 2, 6))[0]).log_softmax(2)
        descend(optimizer, F.ctc_loss(scores, torch.randint(1, 5, (2, 3)), [7, 7], [3, 3]))


@THIRD.correct
def range_test_of_the_learning_rate(wrap):
    optimizer = wrap(SGD((model := mlp()).parameters(), 1), model)
    schedule = lr_scheduler.LambdaLR(optimizer, lambda step: 1e-8 * 1.2**step)
    for x, y in classes(100):
        descend(optimizer, F.cross_entropy(model(x), y))
        schedule.step()


@THIRD.correct
def tasks_that_take_turns_by_the_epoch(wrap):
    model = nn.ModuleDict({"trunk": regularised(6), "first": mlp(), "second": mlp()})
    optimizer = wrap(adam(model), model)
    for task in ("first", "second", "first"):
        model.train()
        for x, y in classes(24):
            descend(optimizer, F.cross_entropy(model[task](model.trunk(x)), y))
        validate(model.trunk)


@THIRD.correct
def greedy_training_of_one_layer_at_a_time(wrap):
    model = nn.ModuleList(mlp(6) for _ in range(2))
    for depth, layer in enumerate(model):
        with wrap(adam(layer), model) as optimizer:
            for x, _ in values(24):
                given = model[0](x).detach() if depth else x
                descend(optimizer, F.mse_loss(layer(given), given))


@THIRD.correct
def federated_averaging(wrap):
    optimizer = wrap(SGD((model := regularised()).parameters(), 0.1), model)
    for _ in range(40):
        clients = [copy.deepcopy(model) for _ in range(2)]
        for client in clients:
            for x, y in classes(2):
                descend(SGD(client.parameters(), 0.1), F.cross_entropy(client(x), y))
        for param, *copies in zip(*(m.parameters() for m in (model, *clients)), strict=True):
            param.grad = (param - torch.stack(copies).mean(0)).detach()
        optimizer.step()


@THIRD.correct
def full_batch_graph_network_evaluated_after_each_step(wrap):
    optimizer = wrap(adam(model := regularised()), model)
    (x, y), links = next(classes(1, 16)), torch.rand(16, 16).softmax(1)
    for _ in range(40):
        model.train()
        for features, labels in track([(x, y)], optimizer, progress=False):
            scores = (links @ model(features)).log_softmax(1)
            descend(optimizer, F.nll_loss(scores[:8], labels[:8]))
        validate(model)


@THIRD.correct
def oversampling_of_a_tiny_data_set(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    sampler = data.WeightedRandomSampler([20.0, 1, 1, 1], 40)
    loader = data.DataLoader(data.TensorDataset(*next(classes(1, 4))), 2, sampler=sampler)
    for _ in range(3):
        for x, y in track(loader, optimizer, progress=False):
            descend(optimizer, F.cross_entropy(model(x), y))


# The rest were written with the checks' code at hand, to look as much like mistakes as they can.


@THIRD.correct
def head_on_a_detached_backbone_in_eval_mode(wrap):
    model = nn.ModuleDict({"backbone": regularised(12), "head": mlp(inputs=12)})
    model.backbone.eval()
    optimizer = wrap(adam(model), model)
    for x, y in classes():
        descend(optimizer, F.cross_entropy(model.head(model.backbone(x).detach()), y))


@THIRD.correct
def baseline_of_as_many_rollouts_as_states(wrap):
    optimizer = wrap(adam(model := mlp(1)), model)
    for state, reward in values():
        returns = reward[:, None] + torch.randn(8, 8)
        descend(optimizer, (model(state) - returns).square().mean())


@THIRD.correct
def stochastic_depth_with_a_layer_that_seldom_runs(wrap):
    model = nn.ModuleList([mlp(6), mlp(6), mlp()])
    optimizer = wrap(adam(model), model)
    for step, (x, y) in enumerate(classes(60)):
        x = x + model[0](x)
        descend(optimizer, F.cross_entropy(model[2](x + model[1](x) if step % 25 == 24 else x), y))


@THIRD.correct
def gradient_cache_for_a_large_contrastive_batch(wrap):
    optimizer = wrap(adam(model := regularised(6)), model)
    for x, _ in classes(size=8):
        with torch.no_grad():
            codes = torch.cat([model(chunk) for chunk in x.chunk(2)])
        F.cross_entropy(codes.requires_grad_() @ x.T, torch.arange(8)).backward()
        for chunk, gradient in zip(x.chunk(2), codes.grad.chunk(2), strict=True):
            (model(chunk) * gradient).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


@THIRD.correct
def pipeline_that_passes_gradients_by_hand(wrap):
    model = nn.ModuleList([mlp(6), mlp()])
    first, second = wrap(adam(model[0]), model), wrap(adam(model[1]), model)
    for x, y in classes():
        received = (sent := model[0](x)).detach().requires_grad_()
        descend(second, F.cross_entropy(model[1](received), y))
        first.zero_grad()
        sent.backward(received.grad)
        first.step()


@THIRD.correct
def cosine_restarts_that_touch_zero(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    schedule = lr_scheduler.CosineAnnealingLR(optimizer, 30)
    for x, y in classes(100):
        descend(optimizer, F.cross_entropy(model(x), y))
        schedule.step()

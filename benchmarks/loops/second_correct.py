"""Correct programs from other fields, written once the checks were finished."""

import copy

import torch
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.optim import SGD, Adam, lr_scheduler, swa_utils

from benchmarks.loops.harness import SECOND
from benchmarks.loops.parts import adam, classes, descend, mlp, regularised, validate, values


@SECOND.correct
def soft_actor_critic(wrap):
    agent = nn.ModuleDict({"actor": mlp(2), "critic": mlp(1, 7)})
    agent["target"] = copy.deepcopy(agent.critic)
    log_alpha = torch.zeros(1, requires_grad=True)
    for_critic, for_actor = wrap(adam(agent.critic), agent), wrap(adam(agent.actor), agent)
    for_alpha = wrap(Adam([log_alpha]), agent)
    for step, (state, reward) in enumerate(values()):
        mean, spread = agent.actor(state).chunk(2, 1)
        policy = Normal(mean, spread.exp())
        pair = torch.cat([state, action := policy.rsample()], 1)
        with torch.no_grad():
            goal = reward[:, None] + 0.9 * agent.target(pair)
        descend(for_critic, F.mse_loss(agent.critic(pair.detach()), goal))
        if step % 2:
            log_prob = policy.log_prob(action)
            descend(for_actor, (log_alpha.exp().detach() * log_prob - agent.critic(pair)).mean())
            descend(for_alpha, -(log_alpha * (log_prob.detach() - 1)).mean())


@SECOND.correct
def ppo_with_a_linear_decay(wrap):
    agent = nn.ModuleDict({"actor": mlp(), "critic": mlp(1)})
    optimizer = wrap(adam(agent), agent)
    for index, (state, reward) in enumerate(values(4)):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - index / 4)
        agent.eval()
        with torch.no_grad():
            action = (old := Categorical(logits=agent.actor(state))).sample()
        for _ in range(16):
            ratio = (Categorical(logits=agent.actor(state)).log_prob(action)).exp()
            ratio = ratio / old.log_prob(action).exp()
            gain = torch.min(ratio * reward, ratio.clamp(0.8, 1.2) * reward).mean()
            descend(optimizer, 0.5 * ((agent.critic(state).view(-1) - reward) ** 2).mean() - gain)


@SECOND.correct
def wgan_with_a_gradient_penalty_and_one_optimizer(wrap):
    nets = nn.ModuleDict({"generator": mlp(6), "critic": mlp(1)})
    optimizer = wrap(adam(nets), nets)
    for step, (x, _) in enumerate(classes(60)):
        fake = nets.generator(torch.randn(8, 6))
        if step % 21 == 20:
            descend(optimizer, -nets.critic(fake).mean())
            continue
        loss = nets.critic(fake.detach()).mean() - nets.critic(x.requires_grad_()).mean()
        (slope,) = torch.autograd.grad(nets.critic(x).sum(), x, create_graph=True)
        descend(optimizer, loss + ((slope.norm(dim=1) - 1) ** 2).mean())


@SECOND.correct
def critic_that_starts_late(wrap):
    nets = nn.ModuleDict({"decoder": mlp(6), "critic": mlp(1)})
    for_decoder, for_critic = wrap(adam(nets.decoder), nets), wrap(adam(nets.critic), nets.critic)
    for step, (x, _) in enumerate(classes()):
        descend(for_decoder, F.l1_loss(made := nets.decoder(x), x))
        for_critic.zero_grad()
        if step >= 25:
            (nets.critic(made.detach()).mean() - nets.critic(x).mean()).backward()
        for_critic.step()


@SECOND.correct
def vq_vae_with_a_moving_codebook(wrap):
    model = nn.ModuleDict({"encoder": mlp(4), "codes": nn.Embedding(5, 4), "decoder": mlp(6, 4)})
    optimizer = wrap(adam(model), model)
    for x, _ in classes():
        index = torch.cdist(z := model.encoder(x), model.codes.weight).argmin(1)
        code = model.codes(index).detach()
        loss = F.mse_loss(model.decoder(z + (code - z).detach()), x) + F.mse_loss(z, code)
        descend(optimizer, loss)
        model.codes.weight.data[index] = code.lerp(z.detach(), 0.01)


@SECOND.correct
def byol(wrap):
    class Byol(nn.Module):
        def __init__(self):
            super().__init__()
            self.target, self.online, self.predictor = mlp(6), mlp(6), mlp(6)

        def forward(self, x):
            goal = self.target(x + 0.1 * torch.randn_like(x)).detach()
            guess = self.predictor(self.online(x + 0.1 * torch.randn_like(x)))
            return -F.cosine_similarity(guess, goal).mean()

    optimizer = wrap(adam(model := Byol()), model)
    for x, _ in classes():
        descend(optimizer, model(x))
        for kept, new in zip(model.target.parameters(), model.online.parameters(), strict=True):
            kept.data.lerp_(new.data, 0.01)


@SECOND.correct
def distillation(wrap):
    nets = nn.ModuleDict({"teacher": regularised().eval(), "student": mlp()})
    optimizer = wrap(adam(nets.student), nets)
    for x, y in classes():
        soft, scores = nets.teacher(x).div(2).softmax(1), nets.student(x)
        loss = F.kl_div(scores.div(2).log_softmax(1), soft, reduction="batchmean")
        descend(optimizer, loss + F.cross_entropy(scores, y, label_smoothing=0.1))


@SECOND.correct
def truncated_backpropagation_with_tied_weights(wrap):
    model = nn.ModuleDict({"words": nn.Embedding(9, 6), "rnn": nn.LSTM(6, 6, 2, dropout=0.1)})
    model["out"] = nn.Linear(6, 9)
    model.out.weight = model.words.weight
    optimizer, state = wrap(SGD(model.parameters(), 0.1), model), None
    for tokens in torch.randint(9, (40, 5, 4)):
        hidden, state = model.rnn(model.words(tokens[:-1]), state)
        descend(
            optimizer,
            F.nll_loss(model.out(hidden).log_softmax(2).flatten(0, 1), tokens[1:].flatten()),
        )
        state = tuple(part.detach() for part in state)


@SECOND.correct
def sparse_embeddings_with_an_optimizer_of_their_own(wrap):
    model = nn.ModuleDict({"table": nn.Embedding(50, 6, sparse=True), "scorer": mlp(1)})
    dense = wrap(adam(model.scorer), model)
    sparse = torch.optim.SparseAdam(model.table.parameters())
    for pairs in torch.randint(50, (40, 2, 8)):
        liked, other = model.scorer(model.table(pairs))
        sparse.zero_grad()
        descend(dense, -F.logsigmoid(liked - other).mean())
        sparse.step()


@SECOND.correct
def segmentation_with_dice_and_focal_losses(wrap):
    model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1))
    optimizer = wrap(adam(model), model)
    for image in torch.randn(40, 2, 1, 2, 2):
        mask, scores = (image[:, 0] > 0).long(), model(image)
        share, each = scores.softmax(1)[:, 1], F.cross_entropy(scores, mask, reduction="none")
        dice = 1 - 2 * (share * mask).sum() / (share.sum() + mask.sum())
        descend(optimizer, dice + ((1 - (-each).exp()) ** 2 * each).mean())


@SECOND.correct
def quantile_regression_with_as_many_quantiles_as_samples(wrap):
    optimizer, levels = wrap(adam(model := mlp(8)), model), torch.linspace(0.1, 0.9, 8)
    for x, y in values():
        error = y[:, None] - model(x)
        descend(optimizer, torch.max(levels * error, (levels - 1) * error).mean())


@SECOND.correct
def cox_and_transport_losses(wrap):
    optimizer = wrap(adam(model := mlp(1)), model)
    for x, y in values():
        risk, at_risk = model(x), (y[:, None] <= y).float()
        cox = -(risk[:, 0] - (risk.exp().T * at_risk).sum(1).log()).mean()
        cost = (risk - y).square()
        descend(optimizer, cox + (cost * (-cost.detach()).softmax(1)).sum())


@SECOND.correct
def maml(wrap):
    optimizer = wrap(adam(model := mlp(1)), model)
    for x, y in values():
        params = dict(model.named_parameters())
        slopes = torch.autograd.grad(
            F.mse_loss(model(x), y[:, None]), [*params.values()], create_graph=True
        )
        fast = {name: p - 0.1 * g for (name, p), g in zip(params.items(), slopes, strict=True)}
        descend(optimizer, F.mse_loss(torch.func.functional_call(model, fast, -x), -y[:, None]))


@SECOND.correct
def adversarial_training(wrap):
    optimizer = wrap(adam(model := regularised()), model)
    for x, y in classes():
        model.eval()
        F.cross_entropy(model(x.requires_grad_()), y).backward()
        model.train()
        for param in model.parameters():
            param.grad.data.fill_(0)
        F.cross_entropy(model(x.detach() + 0.1 * x.grad.sign()), y).backward()
        optimizer.step()


@SECOND.correct
def optimizing_the_input(wrap):
    model, x = regularised().eval(), torch.randn(8, 6, requires_grad=True)
    optimizer = wrap(Adam([x], 0.01), model)
    for _ in range(40):
        descend(optimizer, -model(x)[:, 0].mean())


@SECOND.correct
def gradual_unfreezing_with_pruning_and_averaging(wrap):
    model = regularised()
    parametrizations.weight_norm(model.head)
    model.body.requires_grad_(False)
    optimizer = wrap(Adam([p for p in model.parameters() if p.requires_grad]), model)
    average = swa_utils.AveragedModel(model)
    for step, (x, y) in enumerate(classes(60)):
        if step == 16:
            optimizer.add_param_group({"params": model.body.requires_grad_().parameters()})
        if step == 30:
            prune.l1_unstructured(model.body, "weight", 0.5)
        descend(optimizer, F.cross_entropy(model(x), y))
        if step < 30:
            average.update_parameters(model)
        validate(average)


@SECOND.correct
def one_cycle_then_restarts(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    for schedule in (
        lambda: lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=41),
        lambda: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 16),
    ):
        scheduler = schedule()
        for x, y in classes():
            descend(optimizer, F.cross_entropy(model(x), y))
            scheduler.step()


@SECOND.correct
def head_warmed_up_on_detached_features(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    for step, (x, y) in enumerate(classes()):
        features = model.act(model.body(x))
        descend(
            optimizer, F.cross_entropy(model.head(features if step > 24 else features.detach()), y)
        )

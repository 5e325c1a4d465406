"""Graphs that are cut by mistake, and parts of a model that rightly get no gradient."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, AdamW
from torch.utils.checkpoint import checkpoint

from benchmarks.loops.harness import correct, mistaken, mistaken_early_and_late
from benchmarks.loops.parts import (
    TwoLayers,
    adam,
    classes,
    classify,
    classify_briefly,
    descend,
    from_onset,
    mlp,
    regularised,
    validate,
    values,
)


class _Detaching(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(6, 12), nn.Linear(12, 3)

    def forward(self, x, cut):
        return self.head(cut(self.encoder(x)).relu())


@mistaken_early_and_late("encoder.weight")
def detach_between_layers(wrap, onset):
    optimizer = wrap(adam(model := _Detaching()), model)
    for is_wrong, x, y in from_onset(classes, onset):
        descend(optimizer, F.cross_entropy(model(x, torch.detach if is_wrong else torch.clone), y))


@mistaken("encoder.weight")
def trip_through_numpy(wrap):
    optimizer = wrap(adam(model := _Detaching()), model)
    for _, x, y in from_onset(classes):
        descend(optimizer, F.cross_entropy(model(x, lambda h: torch.tensor(h.data.numpy())), y))


@mistaken_early_and_late("zero_grad()")
def zero_grad_after_backward(wrap, onset):
    optimizer = wrap(adam(model := mlp()), model)
    for is_wrong, x, y in from_onset(classes, onset):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        if is_wrong:
            optimizer.zero_grad()
        optimizer.step()


@mistaken("copied")
def optimizer_of_another_copy(wrap):
    model = copy.deepcopy(original := mlp())
    optimizer = wrap(adam(original), model)
    for _, x, y in from_onset(classes):
        descend(optimizer, F.cross_entropy(model(x), y))


@mistaken("first.weight", held_out_in=1)
def threshold_between_layers(wrap):
    classify_briefly(wrap, TwoLayers(lambda net, x: net.last((net.first(x) > 0).float())))


@mistaken("first.weight", held_out_in=1)
def reentrant_checkpoint_of_the_first_layer(wrap):
    classify_briefly(
        wrap, TwoLayers(lambda net, x: net.last(checkpoint(net.first, x, use_reentrant=True)))
    )


@mistaken("first.weight", held_out_in=1)
def detached_branch_of_a_residual(wrap):
    classify_briefly(wrap, TwoLayers(lambda net, x: net.last(x + net.first(x).detach())))


@mistaken("torch.tensor", held_out_in=1)
def loss_rebuilt_from_a_number(wrap):
    classify_briefly(
        wrap, mlp(), lambda *a: torch.tensor(F.cross_entropy(*a).item(), requires_grad=True)
    )


@correct()
def mean_teacher(wrap):
    student = regularised()
    nets = nn.ModuleDict({"teacher": copy.deepcopy(student).eval(), "student": student})
    optimizer = wrap(adam(nets), nets)
    for x, y in classes():
        target = nets.teacher(x).detach()
        scores = student(x + 0.1 * torch.randn_like(x))
        descend(optimizer, F.cross_entropy(scores, y) + F.mse_loss(scores, target))
        for kept, new in zip(nets.teacher.parameters(), student.parameters(), strict=True):
            kept.data.lerp_(new.data, 0.01)


@correct()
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

    classify(wrap, Heads())


@correct()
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

    classify(wrap, Experts())


@correct()
def backbone_under_no_grad(wrap):
    class Probe(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone, self.head = mlp(12), nn.Linear(12, 3)

        def forward(self, x):
            with torch.no_grad():
                features = self.backbone(x)
            return self.head(features)

    classify(wrap, Probe())


@correct(held_out_in=1)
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


@correct(held_out_in=1)
def critic_that_starts_late(wrap):
    nets = nn.ModuleDict({"decoder": mlp(6), "critic": mlp(1)})
    for_decoder, for_critic = wrap(adam(nets.decoder), nets), wrap(adam(nets.critic), nets.critic)
    for step, (x, _) in enumerate(classes()):
        descend(for_decoder, F.l1_loss(made := nets.decoder(x), x))
        for_critic.zero_grad()
        if step >= 25:
            (nets.critic(made.detach()).mean() - nets.critic(x).mean()).backward()
        for_critic.step()


@correct(held_out_in=1)
def vq_vae_with_a_moving_codebook(wrap):
    model = nn.ModuleDict({"encoder": mlp(4), "codes": nn.Embedding(5, 4), "decoder": mlp(6, 4)})
    optimizer = wrap(adam(model), model)
    for x, _ in classes():
        index = torch.cdist(z := model.encoder(x), model.codes.weight).argmin(1)
        code = model.codes(index).detach()
        loss = F.mse_loss(model.decoder(z + (code - z).detach()), x) + F.mse_loss(z, code)
        descend(optimizer, loss)
        model.codes.weight.data[index] = code.lerp(z.detach(), 0.01)


@correct(held_out_in=1)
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


@correct(held_out_in=1)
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


@correct(held_out_in=1, known_failure="it looks just like a cut by mistake")
def head_warmed_up_on_detached_features(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    for step, (x, y) in enumerate(classes()):
        features = model.act(model.body(x))
        descend(
            optimizer, F.cross_entropy(model.head(features if step > 24 else features.detach()), y)
        )


@correct(held_out_in=2)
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


@correct(held_out_in=2)
def simsiam_with_an_online_probe(wrap):
    model = nn.ModuleDict({"encoder": regularised(6), "predictor": mlp(6), "probe": mlp()})
    optimizer = wrap(adam(model), model)
    for x, y in classes():
        first, second = (model.encoder(x + 0.1 * torch.randn_like(x)) for _ in range(2))
        agreement = F.cosine_similarity(model.predictor(first), second.detach()).mean()
        descend(optimizer, F.cross_entropy(model.probe(first.detach()), y) - agreement)


@correct(held_out_in=2)
def latent_diffusion_with_a_detached_encoder(wrap):
    model = nn.ModuleDict({"encoder": mlp(4), "denoiser": mlp(4, 5)})
    model.encoder.eval()
    optimizer = wrap(AdamW(model.parameters()), model)
    for x, _ in values():
        latent, noise, t = model.encoder(x).detach(), torch.randn(8, 4), torch.rand(8, 1)
        noisy = (1 - t).sqrt() * latent + t.sqrt() * noise
        errors = F.mse_loss(model.denoiser(torch.cat([noisy, t], 1)), noise, reduction="none")
        descend(optimizer, (errors.mean(1) / (1 + t[:, 0])).mean())


@correct(held_out_in=2)
def tasks_that_take_turns_by_the_epoch(wrap):
    model = nn.ModuleDict({"trunk": regularised(6), "first": mlp(), "second": mlp()})
    optimizer = wrap(adam(model), model)
    for task in ("first", "second", "first"):
        model.train()
        for x, y in classes(24):
            descend(optimizer, F.cross_entropy(model[task](model.trunk(x)), y))
        validate(model.trunk)


@correct(held_out_in=2)
def head_on_a_detached_backbone_in_eval_mode(wrap):
    model = nn.ModuleDict({"backbone": regularised(12), "head": mlp(inputs=12)})
    model.backbone.eval()
    optimizer = wrap(adam(model), model)
    for x, y in classes():
        descend(optimizer, F.cross_entropy(model.head(model.backbone(x).detach()), y))


@correct(held_out_in=2)
def stochastic_depth_with_a_layer_that_seldom_runs(wrap):
    model = nn.ModuleList([mlp(6), mlp(6), mlp()])
    optimizer = wrap(adam(model), model)
    for step, (x, y) in enumerate(classes(60)):
        x = x + model[0](x)
        descend(optimizer, F.cross_entropy(model[2](x + model[1](x) if step % 25 == 24 else x), y))


@correct(held_out_in=2)
def pipeline_that_passes_gradients_by_hand(wrap):
    model = nn.ModuleList([mlp(6), mlp()])
    first, second = wrap(adam(model[0]), model), wrap(adam(model[1]), model)
    for x, y in classes():
        received = (sent := model[0](x)).detach().requires_grad_()
        descend(second, F.cross_entropy(model[1](received), y))
        first.zero_grad()
        sent.backward(received.grad)
        first.step()

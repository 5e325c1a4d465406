"""Parameters that nothing updates, and ones that are updated elsewhere or left out on purpose."""

import copy

import torch
from torch import nn
from torch.distributions import Normal
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.optim import SGD, Adam, swa_utils

from benchmarks.loops.harness import correct, mistaken, mistaken_early_and_late
from benchmarks.loops.parts import (
    ALLOWED_STEPS,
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
from benchmarks.loops.trainers import gpt2, token_rows, train_with_transformers


@mistaken_early_and_late("head.weight")
def head_replaced_after_the_optimizer(wrap, onset):
    optimizer = wrap(adam(model := mlp()), model)
    head = nn.Linear(12, 3)
    for is_wrong, x, y in from_onset(classes, onset):
        if is_wrong:
            model.head = head
        descend(optimizer, F.cross_entropy(model(x), y))


@mistaken_early_and_late("body.weight")
def unfrozen_but_never_added(wrap, onset):
    model = mlp()
    optimizer = wrap(adam(model.head), model)
    for is_wrong, x, y in from_onset(classes, onset):
        model.body.requires_grad_(is_wrong)
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


@mistaken("hidden[0].weight")
def layers_in_a_list_attribute(wrap):
    model = mlp()
    model.hidden = [nn.Linear(6, 6)]
    optimizer = wrap(adam(model), model)
    for _, x, y in from_onset(classes):
        descend(optimizer, F.cross_entropy(model(model.hidden[0](x)), y))


@mistaken("norm.weight", held_out_in=1)
def decay_groups_that_miss_a_kind(wrap):
    named = dict((model := regularised()).named_parameters())
    decayed = [p for p in named.values() if p.ndim > 1]
    biases = [p for name, p in named.items() if name.endswith("bias")]
    optimizer = wrap(Adam([{"params": decayed, "weight_decay": 0.1}, {"params": biases}]), model)
    for x, y in classes(ALLOWED_STEPS):
        descend(optimizer, F.cross_entropy(model(x), y))


@mistaken("late.weight", held_out_in=1)
def layer_made_in_forward(wrap):
    def forward(net, x):
        if not hasattr(net, "late"):
            net.late = nn.Linear(6, 6)
        return net.last(net.late(net.first(x)))

    classify_briefly(wrap, TwoLayers(forward))


@mistaken("", held_out_in=1, known_failure="only the model's layers are seen")
def layer_that_the_model_does_not_hold(wrap):
    layers = [nn.Linear(6, 6)]
    classify_briefly(wrap, TwoLayers(lambda net, x: net.last(layers[0](net.first(x)))))


@mistaken("transformer.wte.weight", is_slow=True)
def transformers_with_an_optimizer_of_the_blocks(wrap):
    optimizer = adam((model := gpt2()).transformer.h)
    train_with_transformers(wrap, model, token_rows(), ALLOWED_STEPS, (optimizer, None))


@correct()
def bare_second_optimizer_that_steps_seldom(wrap):
    model = mlp()
    optimizer, slow = wrap(adam(model.head), model), SGD(model.body.parameters(), 0.01)
    for index, (x, y) in enumerate(classes(60)):
        descend(optimizer, F.cross_entropy(model(x), y))
        if index % 50 == 49:
            slow.step()
            slow.zero_grad()


@correct()
def part_updated_by_hand(wrap):
    model = mlp()
    optimizer = wrap(adam(model.head), model)
    for x, y in classes():
        descend(optimizer, F.cross_entropy(model(x), y))
        for param in model.body.parameters():
            param.data -= 0.01 * param.grad
        model.body.zero_grad()


@correct()
def master_weights(wrap):
    model = nn.Sequential(nn.LayerNorm(6), mlp()).bfloat16()
    masters = [param.detach().float().requires_grad_() for param in model.parameters()]
    optimizer = wrap(Adam(masters, 1e-5), model)
    for x, y in classes():
        model.zero_grad()
        F.cross_entropy(model(x.bfloat16()), y).backward()
        for master, param in zip(masters, model.parameters(), strict=True):
            master.grad = param.grad.float()
        optimizer.step()
        for master, param in zip(masters, model.parameters(), strict=True):
            param.data.copy_(master)


@correct()
def lora(wrap):
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = nn.Linear(6, 3).requires_grad_(False)
            self.down, self.up = nn.Linear(6, 2, bias=False), nn.Linear(2, 3, bias=False)
            nn.init.zeros_(self.up.weight)

        def forward(self, x):
            return self.base(x) + self.up(self.down(x))

    classify(wrap, Adapted())


@correct(held_out_in=1)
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


@correct(held_out_in=1)
def distillation(wrap):
    nets = nn.ModuleDict({"teacher": regularised().eval(), "student": mlp()})
    optimizer = wrap(adam(nets.student), nets)
    for x, y in classes():
        soft, scores = nets.teacher(x).div(2).softmax(1), nets.student(x)
        loss = F.kl_div(scores.div(2).log_softmax(1), soft, reduction="batchmean")
        descend(optimizer, loss + F.cross_entropy(scores, y, label_smoothing=0.1))


@correct(held_out_in=1)
def sparse_embeddings_with_an_optimizer_of_their_own(wrap):
    model = nn.ModuleDict({"table": nn.Embedding(50, 6, sparse=True), "scorer": mlp(1)})
    dense = wrap(adam(model.scorer), model)
    sparse = torch.optim.SparseAdam(model.table.parameters())
    for pairs in torch.randint(50, (40, 2, 8)):
        liked, other = model.scorer(model.table(pairs))
        sparse.zero_grad()
        descend(dense, -F.logsigmoid(liked - other).mean())
        sparse.step()


@correct(held_out_in=1)
def optimizing_the_input(wrap):
    model, x = regularised().eval(), torch.randn(8, 6, requires_grad=True)
    optimizer = wrap(Adam([x], 0.01), model)
    for _ in range(40):
        descend(optimizer, -model(x)[:, 0].mean())


@correct(held_out_in=1)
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


@correct(held_out_in=2)
def greedy_training_of_one_layer_at_a_time(wrap):
    model = nn.ModuleList(mlp(6) for _ in range(2))
    for depth, layer in enumerate(model):
        with wrap(adam(layer), model) as optimizer:
            for x, _ in values(24):
                given = model[0](x).detach() if depth else x
                descend(optimizer, F.mse_loss(layer(given), given))


@correct(held_out_in=3)
def bfloat16_with_master_weights(wrap):
    model = copy.deepcopy(master := mlp()).bfloat16()
    optimizer = wrap(adam(master, 1e-5), model)
    for x, y in classes():
        model.zero_grad()
        F.cross_entropy(model(x.bfloat16()), y).backward()
        for kept, used in zip(master.parameters(), model.parameters(), strict=True):
            kept.grad = used.grad.float()
        optimizer.step()
        model.load_state_dict(master.state_dict())

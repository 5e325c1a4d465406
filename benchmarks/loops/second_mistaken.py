"""Mistaken programs from other fields, written once the checks were finished."""

import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional as F
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.checkpoint import checkpoint

from benchmarks.loops.harness import ALLOWED_STEPS, SECOND
from benchmarks.loops.parts import adam, classes, descend, mlp, regularised, validate, values


def _classify(wrap, model, criterion=F.cross_entropy):
    optimizer = wrap(adam(model), model)
    for x, y in classes(ALLOWED_STEPS):
        descend(optimizer, criterion(model(x), y))


@SECOND.mistaken("stale_gradients", "zero_grad")
def zero_grad_once_an_epoch_under_a_scaler(wrap):
    optimizer, scaler = wrap(adam(model := mlp()), model), torch.amp.GradScaler("cpu")
    for _ in range(2):
        optimizer.zero_grad()
        for x, y in classes(ALLOWED_STEPS // 2):
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()


@SECOND.mistaken("stale_gradients", "group0.param4")
def temperature_that_the_model_does_not_clear(wrap):
    model, temperature = mlp(), torch.ones((), requires_grad=True)
    optimizer = wrap(Adam([*model.parameters(), temperature]), model)
    for x, y in classes(ALLOWED_STEPS):
        model.zero_grad()
        F.cross_entropy(model(x) / temperature, y).backward()
        optimizer.step()


@SECOND.mistaken("not_in_optimizer", "norm.weight")
def decay_groups_that_miss_a_kind(wrap):
    named = dict((model := regularised()).named_parameters())
    decayed = [p for p in named.values() if p.ndim > 1]
    biases = [p for name, p in named.items() if name.endswith("bias")]
    optimizer = wrap(Adam([{"params": decayed, "weight_decay": 0.1}, {"params": biases}]), model)
    for x, y in classes(ALLOWED_STEPS):
        descend(optimizer, F.cross_entropy(model(x), y))


class _Net(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.first, self.last, self._forward = nn.Linear(6, 6), nn.Linear(6, 3), forward

    def forward(self, x):
        return self._forward(self, x)


@SECOND.mistaken("not_in_optimizer", "late.weight")
def layer_made_in_forward(wrap):
    def forward(net, x):
        if not hasattr(net, "late"):
            net.late = nn.Linear(6, 6)
        return net.last(net.late(net.first(x)))

    _classify(wrap, _Net(forward))


@SECOND.mistaken("not_in_optimizer", "")
def layer_that_the_model_does_not_hold(wrap):
    layers = [nn.Linear(6, 6)]
    _classify(wrap, _Net(lambda net, x: net.last(layers[0](net.first(x)))))


@SECOND.mistaken("no_gradient", "first.weight")
def threshold_between_layers(wrap):
    _classify(wrap, _Net(lambda net, x: net.last((net.first(x) > 0).float())))


@SECOND.mistaken("no_gradient", "first.weight")
def reentrant_checkpoint_of_the_first_layer(wrap):
    _classify(wrap, _Net(lambda net, x: net.last(checkpoint(net.first, x, use_reentrant=True))))


@SECOND.mistaken("no_gradient", "first.weight")
def detached_branch_of_a_residual(wrap):
    _classify(wrap, _Net(lambda net, x: net.last(x + net.first(x).detach())))


@SECOND.mistaken("no_gradient", "torch.tensor")
def loss_rebuilt_from_a_number(wrap):
    _classify(wrap, mlp(), lambda *a: torch.tensor(F.cross_entropy(*a).item(), requires_grad=True))


@SECOND.mistaken("eval_mode", "the model")
def functional_dropout_after_validation(wrap):
    class Gcn(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(6, 6), nn.Linear(6, 3)

        def forward(self, x):
            return self.last(F.dropout(self.first(x), 0.5, self.training))

    optimizer = wrap(adam(model := Gcn()), model)
    for x, y in classes(1 + ALLOWED_STEPS):
        descend(optimizer, F.cross_entropy(model(x), y))
        validate(model)


@SECOND.mistaken("eval_mode", "dropout")
def transformer_after_validation(wrap):
    model = nn.Sequential(nn.TransformerEncoderLayer(6, 2, 8), nn.Linear(6, 3))
    optimizer = wrap(adam(model), model)
    for step, (x, y) in enumerate(classes(10 + ALLOWED_STEPS)):
        if step == 10:
            validate(model)
        descend(optimizer, F.cross_entropy(model(x), y))


@SECOND.mistaken("wrong_loss_input", "softmax")
def softmax_with_soft_labels(wrap):
    _classify(
        wrap, mlp(squash=nn.Softmax(1)), lambda p, y: F.cross_entropy(p, F.one_hot(y, 3) * 1.0)
    )


@SECOND.mistaken("wrong_loss_input", "softmax")
def softmax_over_the_pixels_classes(wrap):
    model = nn.Sequential(nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 3, 1), nn.Softmax2d())
    _classify(wrap, model, lambda p, y: F.cross_entropy(p, y[:, None, None].expand(8, 2, 3)))


@SECOND.mistaken("wrong_loss_input", "sigmoid")
def sigmoid_into_a_masked_loss(wrap):
    def criterion(scores, y):
        each = F.binary_cross_entropy_with_logits(
            scores.sigmoid(), F.one_hot(y, 3) * 1.0, reduction="none"
        )
        return (each * (mask := torch.rand(8, 3) > 0.2)).sum() / mask.sum()

    _classify(wrap, mlp(), criterion)


@SECOND.mistaken("wrong_loss_input", "softmax", is_slow=True)
def softmax_inside_a_compiled_model(wrap):
    _classify(wrap, torch.compile(mlp(squash=nn.Softmax(1)), backend="aot_eager"))


@SECOND.mistaken("loss_broadcast", "(8, 8)")
def q_values_against_flat_rewards(wrap):
    _classify(wrap, mlp(), lambda q, y: F.smooth_l1_loss(q.gather(1, y[:, None]), y.float()))


@SECOND.mistaken("loss_broadcast", "(8, 8)")
def policy_gradient_with_a_column_of_advantages(wrap):
    _classify(
        wrap, mlp(), lambda s, y: -(Categorical(logits=s).log_prob(y) * torch.randn(8, 1)).mean()
    )


@SECOND.mistaken("loss_broadcast", "(8, 8)")
def half_the_squared_error(wrap):
    optimizer = wrap(adam(model := mlp(1)), model)
    for x, y in values(ALLOWED_STEPS):
        descend(optimizer, (0.5 * (model(x) - y) ** 2).mean())


@SECOND.mistaken("loss_broadcast", "(8, 8, 2, 3)")
def depth_map_with_a_channel(wrap):
    model = nn.Sequential(nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 1, 1))
    _classify(wrap, model, lambda depth, _: F.l1_loss(depth, torch.rand(8, 2, 3)))


@SECOND.mistaken("lr_schedule", "scheduler.step()")
def warm_up_that_is_never_stepped(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 100, 1))
    for x, y in classes(ALLOWED_STEPS):
        descend(optimizer, F.cross_entropy(model(x), y))


@SECOND.mistaken("lr_schedule", "learning rate")
def decay_that_compounds_by_hand(wrap):
    optimizer = wrap(SGD((model := mlp()).parameters(), 0.1), model)
    for step, (x, y) in enumerate(classes(17 + ALLOWED_STEPS)):  # a millionth at step 17
        optimizer.param_groups[0]["lr"] *= 0.9**step
        descend(optimizer, F.cross_entropy(model(x), y))

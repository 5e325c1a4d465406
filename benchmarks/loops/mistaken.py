"""Programs with one mistake each. Most are run with it beginning at three different steps."""

import copy
import functools

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

from benchmarks.loops.harness import ALLOWED_STEPS, FIRST, Program, one_rank
from benchmarks.loops.parts import adam, classes, descend, mlp, regularised, validate, values

_ONSETS = {"": 0, "_from_step_5": 5, "_from_step_34": 34}  # the last is just after a look


def early_and_late(code, names):
    """The program takes the step at which its mistake begins."""

    def register(train):
        for suffix, onset in _ONSETS.items():
            name = train.__name__ + suffix
            FIRST.append(Program(name, functools.partial(train, onset=onset), code, names, False))

    return register


def _steps(data, onset=0):
    """Each batch, after whether the mistake has begun."""
    return ((step >= onset, *batch) for step, batch in enumerate(data(onset + ALLOWED_STEPS)))


@early_and_late("stale_gradients", "zero_grad")
def no_zero_grad(wrap, onset):
    optimizer = wrap(adam(model := mlp()), model)
    for is_wrong, x, y in _steps(classes, onset):
        if not is_wrong:
            optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


@FIRST.mistaken("stale_gradients", "head.bias")
def zero_grad_on_part_of_the_model(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    for _, x, y in _steps(classes):
        model.body.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


@FIRST.mistaken("stale_gradients", "zero_grad", is_slow=True)
def no_zero_grad_under_ddp(wrap):
    with one_rank():
        model = nn.parallel.DistributedDataParallel(mlp(), gradient_as_bucket_view=True)
        optimizer = wrap(adam(model), model)
        for _, x, y in _steps(classes):
            F.cross_entropy(model(x), y).backward()
            optimizer.step()


@early_and_late("not_in_optimizer", "head.weight")
def head_replaced_after_the_optimizer(wrap, onset):
    optimizer = wrap(adam(model := mlp()), model)
    head = nn.Linear(12, 3)
    for is_wrong, x, y in _steps(classes, onset):
        if is_wrong:
            model.head = head
        descend(optimizer, F.cross_entropy(model(x), y))


@early_and_late("not_in_optimizer", "body.weight")
def unfrozen_but_never_added(wrap, onset):
    model = mlp()
    optimizer = wrap(adam(model.head), model)
    for is_wrong, x, y in _steps(classes, onset):
        model.body.requires_grad_(is_wrong)
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


@FIRST.mistaken("not_in_optimizer", "hidden[0].weight")
def layers_in_a_list_attribute(wrap):
    model = mlp()
    model.hidden = [nn.Linear(6, 6)]
    optimizer = wrap(adam(model), model)
    for _, x, y in _steps(classes):
        descend(optimizer, F.cross_entropy(model(model.hidden[0](x)), y))


class _Detaching(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(6, 12), nn.Linear(12, 3)

    def forward(self, x, cut):
        return self.head(cut(self.encoder(x)).relu())


@early_and_late("no_gradient", "encoder.weight")
def detach_between_layers(wrap, onset):
    optimizer = wrap(adam(model := _Detaching()), model)
    for is_wrong, x, y in _steps(classes, onset):
        descend(optimizer, F.cross_entropy(model(x, torch.detach if is_wrong else torch.clone), y))


@FIRST.mistaken("no_gradient", "encoder.weight")
def trip_through_numpy(wrap):
    optimizer = wrap(adam(model := _Detaching()), model)
    for _, x, y in _steps(classes):
        descend(optimizer, F.cross_entropy(model(x, lambda h: torch.tensor(h.data.numpy())), y))


@early_and_late("no_gradient", "zero_grad()")
def zero_grad_after_backward(wrap, onset):
    optimizer = wrap(adam(model := mlp()), model)
    for is_wrong, x, y in _steps(classes, onset):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        if is_wrong:
            optimizer.zero_grad()
        optimizer.step()


@FIRST.mistaken("no_gradient", "copied")
def optimizer_of_another_copy(wrap):
    model = copy.deepcopy(original := mlp())
    optimizer = wrap(adam(original), model)
    for _, x, y in _steps(classes):
        descend(optimizer, F.cross_entropy(model(x), y))


@early_and_late("eval_mode", "drop")
def no_train_after_validation(wrap, onset):
    optimizer = wrap(adam(model := regularised()), model)
    for is_wrong, x, y in _steps(classes, onset):
        if is_wrong:
            validate(model)
        descend(optimizer, F.cross_entropy(model(x), y))


@FIRST.mistaken("eval_mode", "norm")
def new_model_in_eval_mode(wrap):
    optimizer = wrap(adam(model := regularised().eval()), model)
    for _, x, y in _steps(classes):
        descend(optimizer, F.cross_entropy(model(x), y))


@early_and_late("wrong_loss_input", "head")
def softmax_into_cross_entropy(wrap, onset):
    optimizer = wrap(adam(model := mlp()), model)
    for is_wrong, x, y in _steps(classes, onset):
        descend(optimizer, F.cross_entropy(model(x).softmax(1) if is_wrong else model(x), y))


@FIRST.mistaken("wrong_loss_input", "squash")
def sigmoid_into_a_with_logits_loss(wrap):
    optimizer = wrap(adam(model := mlp(1, squash=nn.Sigmoid())), model)
    for _, x, y in _steps(values):
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(model(x).squeeze(1), (y > 0).float())
        loss.backward()
        optimizer.step(loss=loss)


@FIRST.mistaken("wrong_loss_input", "log_softmax")
def scores_into_nll_loss(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    for _, x, y in _steps(classes):
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            loss = F.nll_loss(model(x), y)
        loss.backward()
        optimizer.step(loss=loss.item())


@early_and_late("loss_broadcast", "(8, 8)")
def column_against_row(wrap, onset):
    optimizer = wrap(adam(model := mlp(1)), model)
    for is_wrong, x, y in _steps(values, onset):
        descend(optimizer, F.mse_loss(model(x), y if is_wrong else y[:, None]))


@FIRST.mistaken("loss_broadcast", "head")
def squared_error_by_hand(wrap):
    optimizer = wrap(adam(model := mlp(1)), model)
    for _, x, y in _steps(values):
        descend(optimizer, ((y - model(x)) ** 2).mean())


@FIRST.mistaken("loss_broadcast", "(8,)")
def row_against_column_in_l1(wrap):
    optimizer = wrap(adam(model := mlp(1)), model)
    for _, x, y in _steps(values):
        descend(optimizer, F.l1_loss(model(x).squeeze(), y[:, None]))


@early_and_late("lr_schedule", "learning rate")
def schedule_that_is_too_short(wrap, onset):
    optimizer = wrap(adam(model := mlp()), model)
    schedule = lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - (step + 1) / (onset + 1)))
    for _, x, y in _steps(classes, onset):
        descend(optimizer, F.cross_entropy(model(x), y))
        schedule.step()


@FIRST.mistaken("lr_schedule", "every batch")
def schedule_of_epochs_stepped_on_batches(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    schedule = lr_scheduler.StepLR(optimizer, 3)
    for _, x, y in _steps(classes, onset=18):  # where it reaches a millionth
        descend(optimizer, F.cross_entropy(model(x), y))
        schedule.step()

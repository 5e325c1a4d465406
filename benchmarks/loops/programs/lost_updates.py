"""Updates that round to nothing, and correct training in 16 bits or at a low rate."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, AdamW, lr_scheduler

from benchmarks.loops.harness import correct, mistaken
from benchmarks.loops.parts import ALLOWED_STEPS, adam, classes, descend, mlp, regularised


def _train_in(wrap, dtype, make_optimizer, steps=ALLOWED_STEPS, warm_up=0):
    model = mlp().to(dtype)
    optimizer = wrap(make_optimizer(model), model)
    schedule = warm_up and lr_scheduler.LambdaLR(optimizer, lambda step: min(step / warm_up, 1))
    for x, y in classes(steps):
        descend(optimizer, F.cross_entropy(model(x.to(dtype)), y))
        if schedule:
            schedule.step()


def _in_bfloat16(optimizer, model, steps, schedule=None):
    for x, y in classes(steps):
        descend(optimizer, F.cross_entropy(model(x.bfloat16()).float(), y))
        if schedule:
            schedule.step()


@mistaken("bfloat16")
def fine_tuning_in_bfloat16(wrap):
    _train_in(wrap, torch.bfloat16, lambda model: adam(model, 1e-5))


@mistaken("float16")
def sgd_on_float16_weights(wrap):
    _train_in(wrap, torch.float16, lambda model: SGD(model.parameters(), 1e-5))


@correct()
def bfloat16_weights_with_a_warm_up(wrap):
    _train_in(wrap, torch.bfloat16, adam, steps=120, warm_up=100)


@correct()
def fine_tuning_in_float32_at_a_low_rate(wrap):
    _train_in(wrap, torch.float32, lambda model: adam(model, 1e-6), steps=40)


@correct(held_out_in=3)
def bfloat16_with_a_cosine_decay(wrap):
    optimizer = wrap(AdamW((model := mlp().bfloat16()).parameters(), 3e-3), model)
    _in_bfloat16(optimizer, model, 300, lr_scheduler.CosineAnnealingLR(optimizer, 300))


@correct(held_out_in=3)
def bfloat16_with_one_cycle(wrap):
    optimizer = wrap(AdamW((model := regularised().bfloat16()).parameters()), model)
    _in_bfloat16(optimizer, model, 300, lr_scheduler.OneCycleLR(optimizer, 3e-3, 301))


@correct(held_out_in=3)
def bfloat16_with_a_rate_that_is_cut_twice(wrap):
    optimizer = wrap(SGD((model := mlp().bfloat16()).parameters(), 0.1, momentum=0.9), model)
    _in_bfloat16(optimizer, model, 300, lr_scheduler.StepLR(optimizer, 100))


@correct(held_out_in=3)
def float32_adapter_on_a_bfloat16_model(wrap):
    base, adapter = mlp().bfloat16().requires_grad_(False), mlp()
    nn.init.zeros_(adapter.head.weight)
    optimizer = wrap(AdamW(adapter.parameters(), 1e-5), nn.ModuleList([base, adapter]))
    _in_bfloat16(optimizer, lambda x: base(x) + adapter(x.float()), 40)

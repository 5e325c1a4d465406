"""Correct programs that differ in how they clear, accumulate and apply gradients."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, lr_scheduler

from benchmarks.loops.harness import FIRST, one_rank
from benchmarks.loops.parts import adam, classes, descend, mlp, regularised, validate


@FIRST.correct
def epochs_with_validation(wrap):
    optimizer = wrap(adam(model := regularised()), model)
    for _ in range(5):
        model.train()
        for x, y in classes(8):
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step(loss=loss)
            optimizer.zero_grad(set_to_none=False)
        validate(model)


@FIRST.correct
def accumulation_with_clipping(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    for index, (x, y) in enumerate(classes(90)):
        (F.cross_entropy(model(x), y) / 3).backward()
        if index % 3 == 2:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            model.zero_grad()


@FIRST.correct
def clearing_through_data(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    for x, y in classes():
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        for param in model.parameters():
            param.grad.data.zero_()


@FIRST.correct
def gradients_assigned_by_hand(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    params = list(model.parameters())
    for param in params:
        param.grad = torch.zeros_like(param)
    for x, y in classes():
        gradients = torch.autograd.grad(F.cross_entropy(model(x), y), params)
        for param, gradient in zip(params, gradients, strict=True):
            param.grad.copy_(gradient)
        optimizer.step()


@FIRST.correct
def loss_scaling(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
    for x, y in classes():
        optimizer.zero_grad(set_to_none=False)
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


@FIRST.slow
def ddp_with_bucket_views(wrap):
    with one_rank():
        model = nn.parallel.DistributedDataParallel(mlp(), gradient_as_bucket_view=True)
        optimizer = wrap(adam(model), model)
        for x, y in classes():
            optimizer.zero_grad(set_to_none=False)
            with model.no_sync():
                F.cross_entropy(model(-x), y).backward()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()


@FIRST.slow
def compiled(wrap):
    model = torch.compile(regularised(), backend="aot_eager")
    optimizer = wrap(adam(model), model)
    for x, y in classes():
        descend(optimizer, F.cross_entropy(model(x), y))


@FIRST.correct
def gan_with_two_wrappers(wrap):
    nets = nn.ModuleDict({"generator": mlp(6), "critic": mlp(1)})
    generate, judge = nets.values()
    for_generator, for_critic = wrap(adam(generate), nets), wrap(adam(judge), nets)
    real, fake = torch.ones(8, 1), torch.zeros(8, 1)
    for x, _ in classes():
        made = generate(torch.randn(8, 6))
        for_critic.zero_grad(set_to_none=False)
        F.binary_cross_entropy_with_logits(judge(x), real).backward()
        F.binary_cross_entropy_with_logits(judge(made.detach()), fake).backward()
        for_critic.step()
        descend(for_generator, F.binary_cross_entropy_with_logits(judge(made), real))


@FIRST.correct
def bare_second_optimizer_that_steps_seldom(wrap):
    model = mlp()
    optimizer, slow = wrap(adam(model.head), model), SGD(model.body.parameters(), 0.01)
    for index, (x, y) in enumerate(classes(60)):
        descend(optimizer, F.cross_entropy(model(x), y))
        if index % 50 == 49:
            slow.step()
            slow.zero_grad()


@FIRST.correct
def part_updated_by_hand(wrap):
    model = mlp()
    optimizer = wrap(adam(model.head), model)
    for x, y in classes():
        descend(optimizer, F.cross_entropy(model(x), y))
        for param in model.body.parameters():
            param.data -= 0.01 * param.grad
        model.body.zero_grad()


@FIRST.correct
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


@FIRST.correct
def warm_up_from_zero_and_cosine_to_zero(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    rise = lr_scheduler.LambdaLR(optimizer, lambda step: step / 20)
    schedule = lr_scheduler.SequentialLR(
        optimizer, [rise, lr_scheduler.CosineAnnealingLR(optimizer, 40)], [20]
    )
    for x, y in classes(61):
        descend(optimizer, F.cross_entropy(model(x), y))
        schedule.step()


@FIRST.correct
def group_frozen_by_a_rate_of_zero(wrap):
    model = mlp()
    groups = [{"params": model.body.parameters(), "lr": 0}, {"params": model.head.parameters()}]
    optimizer = wrap(Adam(groups), model)
    schedule = lr_scheduler.MultiStepLR(optimizer, [4, 8, 12, 16])
    for x, y in classes():
        descend(optimizer, F.cross_entropy(model(x), y))
        schedule.step()


@FIRST.correct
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


@FIRST.correct
def accuracy_between_backward_and_step(wrap):
    optimizer = wrap(adam(model := regularised()), model)
    for x, y in classes():
        model.train()
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        validate(model)
        optimizer.step()

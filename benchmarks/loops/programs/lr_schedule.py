"""Rates that fall to nothing by mistake, and schedules that rightly start or end there."""

import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional as F
from torch.optim import SGD, Adam, lr_scheduler

from benchmarks.loops.harness import correct, mistaken, mistaken_early_and_late
from benchmarks.loops.parts import ALLOWED_STEPS, adam, classes, descend, from_onset, mlp, values


@mistaken_early_and_late("learning rate")
def schedule_that_is_too_short(wrap, onset):
    optimizer = wrap(adam(model := mlp()), model)
    schedule = lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - (step + 1) / (onset + 1)))
    for _, x, y in from_onset(classes, onset):
        descend(optimizer, F.cross_entropy(model(x), y))
        schedule.step()


@mistaken("every batch")
def schedule_of_epochs_stepped_on_batches(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    schedule = lr_scheduler.StepLR(optimizer, 3)
    for _, x, y in from_onset(classes, onset=18):  # where it reaches a millionth
        descend(optimizer, F.cross_entropy(model(x), y))
        schedule.step()


@mistaken("scheduler.step()", held_out_in=1)
def warm_up_that_is_never_stepped(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 100, 1))
    for x, y in classes(ALLOWED_STEPS):
        descend(optimizer, F.cross_entropy(model(x), y))


@mistaken("learning rate", held_out_in=1)
def decay_that_compounds_by_hand(wrap):
    optimizer = wrap(SGD((model := mlp()).parameters(), 0.1), model)
    for step, (x, y) in enumerate(classes(17 + ALLOWED_STEPS)):  # a millionth at step 17
        optimizer.param_groups[0]["lr"] *= 0.9**step
        descend(optimizer, F.cross_entropy(model(x), y))


@correct()
def warm_up_from_zero_and_cosine_to_zero(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    rise = lr_scheduler.LambdaLR(optimizer, lambda step: step / 20)
    schedule = lr_scheduler.SequentialLR(
        optimizer, [rise, lr_scheduler.CosineAnnealingLR(optimizer, 40)], [20]
    )
    for x, y in classes(61):
        descend(optimizer, F.cross_entropy(model(x), y))
        schedule.step()


@correct()
def group_frozen_by_a_rate_of_zero(wrap):
    model = mlp()
    groups = [{"params": model.body.parameters(), "lr": 0}, {"params": model.head.parameters()}]
    optimizer = wrap(Adam(groups), model)
    schedule = lr_scheduler.MultiStepLR(optimizer, [4, 8, 12, 16])
    for x, y in classes():
        descend(optimizer, F.cross_entropy(model(x), y))
        schedule.step()


@correct(held_out_in=1)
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


@correct(held_out_in=1)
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


@correct(held_out_in=2)
def speech_recognition_with_ctc_and_a_noam_schedule(wrap):
    model = nn.ModuleDict({"rnn": nn.GRU(6, 8, 2, dropout=0.1), "head": nn.Linear(8, 5)})
    optimizer = wrap(Adam(model.parameters(), 0), model)
    for step in range(1, 41):
        optimizer.param_groups[0]["lr"] = 0.1 * min(step**-0.5, step * 4000**-1.5)
        scores = model.head(model.rnn(torch.randn(7, 2, 6))[0]).log_softmax(2)
        descend(optimizer, F.ctc_loss(scores, torch.randint(1, 5, (2, 3)), [7, 7], [3, 3]))


@correct(held_out_in=2)
def range_test_of_the_learning_rate(wrap):
    optimizer = wrap(SGD((model := mlp()).parameters(), 1), model)
    schedule = lr_scheduler.LambdaLR(optimizer, lambda step: 1e-8 * 1.2**step)
    for x, y in classes(100):
        descend(optimizer, F.cross_entropy(model(x), y))
        schedule.step()


@correct(held_out_in=2)
def cosine_restarts_that_touch_zero(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    schedule = lr_scheduler.CosineAnnealingLR(optimizer, 30)
    for x, y in classes(100):
        descend(optimizer, F.cross_entropy(model(x), y))
        schedule.step()

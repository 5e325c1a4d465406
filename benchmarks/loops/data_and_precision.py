"""Programs for `repeated_data`, which needs `track`, and for `lost_updates`."""

import random

import torch
from torch.nn import functional as F
from torch.optim import SGD, lr_scheduler
from torch.utils import data

from benchmarks.loops.harness import ALLOWED_STEPS, FIRST
from benchmarks.loops.parts import adam, classes, descend, mlp
from pymonitor import track


class _Stream(data.IterableDataset):
    def __init__(self, is_sharded):
        self.rows, self.is_sharded = list(zip(*next(classes(1, 80)), strict=True)), is_sharded

    def __iter__(self):
        worker = data.get_worker_info()
        return iter(self.rows[worker.id :: worker.num_workers] if self.is_sharded else self.rows)


class _Generated(data.Dataset):
    def __init__(self):
        self.random = random.Random(0)

    def __len__(self):
        return 8 * ALLOWED_STEPS

    def __getitem__(self, index):
        x = torch.tensor([self.random.gauss(0, 1) for _ in range(6)])
        return x, x[:3].argmax()


def _train_on(wrap, loader, epochs=1, before_epoch=lambda epoch: None):
    optimizer = wrap(adam(model := mlp()), model)
    for epoch in range(epochs):
        before_epoch(epoch)
        for x, y in track(loader, optimizer, progress=False):
            descend(optimizer, F.cross_entropy(model(x), y))


def _rows():
    return data.TensorDataset(*next(classes(1, 80)))


@FIRST.correct
def loader_that_does_not_shuffle(wrap):
    _train_on(wrap, data.DataLoader(_rows(), 8), epochs=3)


@FIRST.correct
def sampler_that_is_told_the_epoch(wrap):
    sampler = data.DistributedSampler(rows := _rows(), num_replicas=1, rank=0)
    _train_on(wrap, data.DataLoader(rows, 8, sampler=sampler), 3, sampler.set_epoch)


@FIRST.slow
def stream_shared_among_workers(wrap):
    _train_on(wrap, data.DataLoader(_Stream(is_sharded=True), 8, num_workers=2), epochs=2)


@FIRST.mistaken("repeated_data", "set_epoch")
def sampler_that_is_never_told_the_epoch(wrap):
    sampler = data.DistributedSampler(rows := _rows(), num_replicas=1, rank=0)
    _train_on(wrap, data.DataLoader(rows, 8, sampler=sampler), epochs=3)


@FIRST.mistaken("repeated_data", "seed")
def seed_set_in_every_epoch(wrap):
    _train_on(wrap, data.DataLoader(_rows(), 8, shuffle=True), 3, lambda _: torch.manual_seed(0))


@FIRST.mistaken("repeated_data", "get_worker_info", is_slow=True)
def whole_stream_in_every_worker(wrap):
    _train_on(wrap, data.DataLoader(_Stream(is_sharded=False), 8, num_workers=2))


@FIRST.mistaken("repeated_data", "seed", is_slow=True)
def generator_copied_into_every_worker(wrap):
    _train_on(wrap, data.DataLoader(_Generated(), 8, num_workers=2))


def _train_in(wrap, dtype, make_optimizer, steps=ALLOWED_STEPS, warm_up=0):
    model = mlp().to(dtype)
    optimizer = wrap(make_optimizer(model), model)
    schedule = warm_up and lr_scheduler.LambdaLR(optimizer, lambda step: min(step / warm_up, 1))
    for x, y in classes(steps):
        descend(optimizer, F.cross_entropy(model(x.to(dtype)), y))
        if schedule:
            schedule.step()


@FIRST.correct
def bfloat16_weights_with_a_warm_up(wrap):
    _train_in(wrap, torch.bfloat16, adam, steps=120, warm_up=100)


@FIRST.correct
def fine_tuning_in_float32_at_a_low_rate(wrap):
    _train_in(wrap, torch.float32, lambda model: adam(model, 1e-6), steps=40)


@FIRST.mistaken("lost_updates", "bfloat16")
def fine_tuning_in_bfloat16(wrap):
    _train_in(wrap, torch.bfloat16, lambda model: adam(model, 1e-5))


@FIRST.mistaken("lost_updates", "float16")
def sgd_on_float16_weights(wrap):
    _train_in(wrap, torch.float16, lambda model: SGD(model.parameters(), 1e-5))

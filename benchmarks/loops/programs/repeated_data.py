"""Epochs, workers and ranks that repeat their data by mistake, and ones that do not."""

import random

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel
from torch.nn import functional as F
from torch.utils import data

from benchmarks.loops.harness import correct, mistaken
from benchmarks.loops.parts import ALLOWED_STEPS, adam, classes, descend, mlp
from benchmarks.loops.ranks import correct_on_two_ranks, train_under_ddp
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


@mistaken("set_epoch")
def sampler_that_is_never_told_the_epoch(wrap):
    sampler = data.DistributedSampler(rows := _rows(), num_replicas=1, rank=0)
    _train_on(wrap, data.DataLoader(rows, 8, sampler=sampler), epochs=3)


@mistaken("seed")
def seed_set_in_every_epoch(wrap):
    _train_on(wrap, data.DataLoader(_rows(), 8, shuffle=True), 3, lambda _: torch.manual_seed(0))


@mistaken("get_worker_info", is_slow=True)
def whole_stream_in_every_worker(wrap):
    _train_on(wrap, data.DataLoader(_Stream(is_sharded=False), 8, num_workers=2))


@mistaken("seed", is_slow=True)
def generator_copied_into_every_worker(wrap):
    _train_on(wrap, data.DataLoader(_Generated(), 8, num_workers=2))


@mistaken("add the rank to the seed", is_slow=True)
def ranks_that_draw_the_same_data(wrap):
    train_under_ddp(wrap, is_seeded_alike=True)


@correct()
def loader_that_does_not_shuffle(wrap):
    _train_on(wrap, data.DataLoader(_rows(), 8), epochs=3)


@correct()
def sampler_that_is_told_the_epoch(wrap):
    sampler = data.DistributedSampler(rows := _rows(), num_replicas=1, rank=0)
    _train_on(wrap, data.DataLoader(rows, 8, sampler=sampler), 3, sampler.set_epoch)


@correct(is_slow=True)
def stream_shared_among_workers(wrap):
    _train_on(wrap, data.DataLoader(_Stream(is_sharded=True), 8, num_workers=2), epochs=2)


@correct(is_slow=True)
def two_ranks_seeded_differently(wrap):
    train_under_ddp(wrap)


@correct(held_out_in=2)
def oversampling_of_a_tiny_data_set(wrap):
    optimizer = wrap(adam(model := mlp()), model)
    sampler = data.WeightedRandomSampler([20.0, 1, 1, 1], 40)
    loader = data.DataLoader(data.TensorDataset(*next(classes(1, 4))), 2, sampler=sampler)
    for _ in range(3):
        for x, y in track(loader, optimizer, progress=False):
            descend(optimizer, F.cross_entropy(model(x), y))


@correct_on_two_ranks(held_out_in=3)
def tensor_parallel_on_one_batch(wrap, _):
    torch.manual_seed(0)
    plan = {"body": parallel.ColwiseParallel(), "head": parallel.RowwiseParallel()}
    net = parallel.parallelize_module(mlp(), init_device_mesh("cpu", (2,)), plan)
    optimizer = wrap(adam(net), net)
    for x, y in classes():
        descend(optimizer, F.cross_entropy(net(x), y))

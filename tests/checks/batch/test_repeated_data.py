"""`repeated_data` is given for a loader that repeats by mistake, and for no other."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

from pymonitor import track
from tests.support import Run, codes, only

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker processes|fork)")
ROWS = torch.randn(96, 12, generator=torch.Generator().manual_seed(1))
TOKENS = torch.randint(50, (96, 12), generator=torch.Generator().manual_seed(1))


class Stream(IterableDataset):
    """`samples` takes the worker's number."""

    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples(info.id if (info := get_worker_info()) else 0))


class SizedStream(Stream):
    def __len__(self):
        return 1000


class Computed(data.Dataset):
    def __init__(self, sample):
        self.sample, self.random = sample, np.random.default_rng(0)

    def __len__(self):
        return 90

    def __getitem__(self, index):
        return self.sample(self.random, index)


class Seeded(data.Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(96), 96))


class ShuffledStream(Seeded, IterableDataset):
    def __init__(self, shuffle=True):
        self.shuffle, self.shuffle_seed = shuffle, 42

    def __iter__(self):
        return iter(ROWS[list(super().__iter__())] if self.shuffle else ROWS)


def train(loader, epochs=1, steps=None, before_epoch=lambda epoch: None, run=None):
    run = run or Run()
    for epoch in range(epochs):
        before_epoch(epoch)
        for _ in itertools.islice(track(loader, run.optimizer, progress=False), steps):
            run.step()
    return run.optimizer.findings()


def permuted(worker):
    return ROWS[torch.randperm(96)]


def shard(dataset, batch_size=8, **options):
    return DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset, 2, 0, **options))


REPEATING_WORKERS = {
    "not sharded": (Stream(lambda _: ROWS), {}, "num_workers"),
    "one sample at a time": (Stream(lambda _: TOKENS), {"batch_size": None}, "num_workers"),
    "text": (Stream(lambda _: map(str, range(200))), {}, "num_workers"),
    "one generator": (Computed(lambda random, _: random.normal(size=4)), {}, ".seed"),
    "16 samples": (
        data.Subset(Computed(lambda random, _: random.integers(1000, size=3)), range(16)),
        {"batch_size": 2, "num_workers": 4},
        ".seed",
    ),
    "same noise for other samples": (
        Computed(lambda random, index: (ROWS[index], random.normal(size=4))),
        {"shuffle": True},
        "batch[1]",
    ),
    "each shuffles it all": (SizedStream(permuted), {}, "order of its own"),
}


@pytest.mark.parametrize("name", REPEATING_WORKERS)
def test_workers_that_repeat_one_another_are_found_in_20_steps(name):
    dataset, options, words = REPEATING_WORKERS[name]
    loader = DataLoader(dataset, **{"batch_size": 8, "num_workers": 2, **options})
    finding = only(train(loader, steps=20), "repeated_data")
    assert (finding.severity, finding.step, finding.evidence["origin"]) == ("warning", 0, "workers")
    assert words in finding.message


def test_stream_that_each_worker_shuffles_is_found_once_it_has_ended():
    loader = DataLoader(Stream(permuted), 8, num_workers=2)
    assert "repeated_data" not in codes(train(loader, steps=23))
    assert "order of its own" in only(train(loader), "repeated_data").message


SOUND_WORKERS = {
    "sharded": (Stream(lambda worker: ROWS[worker::2]), {}),
    "same labels": (Stream(lambda worker: zip(ROWS[worker::2], range(48), strict=True)), {}),
    "same labels for other text": (
        SizedStream(lambda worker: ((f"{worker} {n}", n) for n in range(96))),
        {},
    ),
    "one batch overfitted": (SizedStream(lambda _: ROWS[:8].repeat(12, 1)), {}),
    "with replacement": (SizedStream(lambda _: ROWS[torch.randint(96, (128,))]), {}),
    "two samples": (Stream(lambda _: ROWS[torch.randint(2, (20,))]), {"batch_size": 1}),
    "sampler that repeats": (
        ROWS,
        {"batch_size": 1, "batch_sampler": [range(n // 2, 96, 12) for n in range(24)]},
    ),
    "each sample twice": (ROWS[:12].repeat_interleave(2, 0), {"batch_size": 1}),
}


@pytest.mark.parametrize("name", SOUND_WORKERS)
def test_sound_workers_are_left_in_peace(name):
    dataset, options = SOUND_WORKERS[name]
    loader = DataLoader(dataset, **{"batch_size": 8, "num_workers": 2, **options})
    assert "repeated_data" not in codes(train(loader))


@pytest.mark.parametrize(
    ("loader", "before_epoch", "words"),
    [
        (shard(ROWS), id, "sampler's set_epoch"),
        (DataLoader(ROWS, 8, sampler=Seeded()), id, "sampler's set_epoch"),
        (DataLoader(ShuffledStream(), 8), id, "dataset's set_epoch"),
        (DataLoader(ROWS, 1, shuffle=True), lambda _: torch.manual_seed(0), "Seed once"),
    ],
)
def test_order_that_repeats_is_found_in_the_second_epoch(loader, before_epoch, words):
    finding = only(train(loader, 2, before_epoch=before_epoch), "repeated_data")
    assert (finding.severity, finding.evidence["origin"]) == ("warning", "epochs")
    assert finding.step == len(list(loader))
    assert words in finding.message


def test_epochs_that_are_cut_short_take_one_more():
    assert "repeated_data" not in codes(train(shard(ROWS), 2, steps=4))
    assert only(train(shard(ROWS), 3, steps=4), "repeated_data").step == 8


@pytest.mark.parametrize(
    ("loader", "epochs"),
    [
        (DataLoader(ROWS, 16), 3),
        (DataLoader(ROWS, 16, shuffle=True), 3),
        (shard(ROWS, shuffle=False), 3),
        (DataLoader(ROWS, 8, sampler=random.Random(0).sample(range(96), 96)), 3),
        (DataLoader(ROWS, 16, sampler=data.RandomSampler(ROWS, replacement=True)), 3),
        (DataLoader(ROWS[:3], 2, shuffle=True), 30),
        (shard(ROWS[:16]), 3),
        (shard(ROWS[:32], 16), 3),  # all in one batch
        (shard(ROWS[:22], 4), 3),  # eleven samples
        (DataLoader(ROWS, 8, sampler=type("RandomInNameOnly", (list,), {})(range(96))), 3),
        (DataLoader(ShuffledStream(shuffle=False), 8), 3),
        (DataLoader(type("RandomStream", (Stream,), {})(lambda _: ROWS), 8), 3),
    ],
)
def test_loader_that_does_not_shuffle_or_shuffles_well_is_left_in_peace(loader, epochs):
    assert "repeated_data" not in codes(train(loader, epochs))


def test_sampler_may_want_the_epoch_for_something_else_than_shuffling():
    class ByLength(Seeded):
        def __iter__(self):
            return iter(ROWS[:, 0].argsort().tolist())

    loader = DataLoader(ROWS, 8, sampler=ByLength())
    assert "repeated_data" not in codes(train(loader, 2, before_epoch=loader.sampler.set_epoch))


def test_validating_or_resuming_with_the_same_order_is_no_repeat():
    run, loader = Run(), shard(ROWS)
    start = run.optimizer.state_dict()

    def look_ahead(epoch):
        loader.sampler.set_epoch(epoch)
        list(track(loader, run.optimizer, progress=False))

    train(loader, 2, before_epoch=look_ahead, run=run)
    run.optimizer.load_state_dict(start)
    assert "repeated_data" not in codes(train(loader, run=run))

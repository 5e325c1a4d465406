"""Runs a program on two ranks."""

import contextlib
import functools
import logging
import tempfile

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.loops.harness import PROGRAMS, Program, file_of, process_group
from benchmarks.loops.parts import (
    ALLOWED_STEPS,
    adam,
    classes,
    descend,
    mlp,
    regularised,
)
from pymonitor import MonitoredOptimizer


def _train_rank_under_ddp(rank, folder, bypasses_from, has_outside_head, is_seeded_alike):
    logging.getLogger("pymonitor.findings").setLevel(logging.CRITICAL)
    torch.manual_seed(0 if is_seeded_alike else rank)
    with process_group(folder, rank, ranks=2):
        net, head = mlp(), nn.Linear(3, 3) if has_outside_head else nn.Identity()
        ddp = nn.parallel.DistributedDataParallel(net)
        inner = adam(nn.ModuleList([ddp, head]))
        with MonitoredOptimizer(inner, ddp, log_dir=f"{folder}/run") as optimizer:
            for step, (x, y) in enumerate(classes((bypasses_from or 0) + ALLOWED_STEPS)):
                is_bypassed = bypasses_from is not None and step >= bypasses_from
                descend(optimizer, F.cross_entropy(head((net if is_bypassed else ddp)(x)), y))


def train_under_ddp(wrap, bypasses_from=None, has_outside_head=False, is_seeded_alike=False):
    with tempfile.TemporaryDirectory() as folder:
        settings = folder, bypasses_from, has_outside_head, is_seeded_alike
        torch.multiprocessing.spawn(_train_rank_under_ddp, settings, nprocs=2)
        wrap.read(f"{folder}/run")


def _on_rank(rank, folder, train):
    logging.getLogger("pymonitor.findings").setLevel(logging.CRITICAL)
    torch.manual_seed(0)
    net = regularised()
    torch.manual_seed(rank + 1)
    with process_group(folder, rank, ranks=2), contextlib.ExitStack() as stack:
        monitor = functools.partial(MonitoredOptimizer, log_dir=f"{folder}/run")
        train(lambda *both, **options: stack.enter_context(monitor(*both, **options)), net)


def _spawn(train, wrap):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_on_rank, (folder, train), nprocs=2)
        wrap.read(f"{folder}/run")


def correct_on_two_ranks(**tags):
    """The program also takes a network, which is the same on both ranks."""

    def register(train):
        spawn = functools.partial(_spawn, train)
        PROGRAMS.append(Program(train.__name__, spawn, file_of(train), is_slow=True, **tags))
        return train  # the other processes look it up by its name

    return register

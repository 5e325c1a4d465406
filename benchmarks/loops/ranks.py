"""Programs of two ranks, for `replica_drift` and `repeated_data`."""

import logging
import tempfile

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.loops.harness import ALLOWED_STEPS, FIRST, process_group
from benchmarks.loops.parts import adam, classes, descend, mlp
from pymonitor import MonitoredOptimizer


def _on_rank(rank, folder, bypasses_from, has_outside_head, is_seeded_alike):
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


def _train(wrap, bypasses_from=None, has_outside_head=False, is_seeded_alike=False):
    with tempfile.TemporaryDirectory() as folder:
        settings = folder, bypasses_from, has_outside_head, is_seeded_alike
        torch.multiprocessing.spawn(_on_rank, settings, nprocs=2)
        wrap.read(f"{folder}/run")


@FIRST.slow
def two_ranks_seeded_differently(wrap):
    _train(wrap)


@FIRST.mistaken("replica_drift", ".module", is_slow=True)
def ddp_bypassed(wrap):
    _train(wrap, bypasses_from=0)


@FIRST.mistaken("replica_drift", ".module", is_slow=True)
def ddp_bypassed_from_step_34(wrap):
    _train(wrap, bypasses_from=34)


@FIRST.mistaken("repeated_data", "add the rank to the seed", is_slow=True)
def ranks_that_draw_the_same_data(wrap):
    _train(wrap, is_seeded_alike=True)


@FIRST.mistaken("replica_drift", "inside the DDP wrapper", is_slow=True)
def head_outside_ddp(wrap):
    _train(wrap, has_outside_head=True)

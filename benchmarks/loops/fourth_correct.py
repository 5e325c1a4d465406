"""Correct programs in 16 bits and on two ranks, written after those checks were finished."""

import contextlib
import copy
import functools
import logging
import tempfile

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import parallel
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Adam, AdamW, lr_scheduler

from benchmarks.loops.harness import FOURTH, Program, process_group
from benchmarks.loops.parts import adam, classes, descend, mlp, regularised
from pymonitor import MonitoredOptimizer


def _in_bfloat16(optimizer, model, steps, schedule=None):
    for x, y in classes(steps):
        descend(optimizer, F.cross_entropy(model(x.bfloat16()).float(), y))
        if schedule:
            schedule.step()


@FOURTH.correct
def bfloat16_with_a_cosine_decay(wrap):
    optimizer = wrap(AdamW((model := mlp().bfloat16()).parameters(), 3e-3), model)
    _in_bfloat16(optimizer, model, 300, lr_scheduler.CosineAnnealingLR(optimizer, 300))


@FOURTH.correct
def bfloat16_with_one_cycle(wrap):
    optimizer = wrap(AdamW((model := regularised().bfloat16()).parameters()), model)
    _in_bfloat16(optimizer, model, 300, lr_scheduler.OneCycleLR(optimizer, 3e-3, 301))


@FOURTH.correct
def bfloat16_with_a_rate_that_is_cut_twice(wrap):
    optimizer = wrap(SGD((model := mlp().bfloat16()).parameters(), 0.1, momentum=0.9), model)
    _in_bfloat16(optimizer, model, 300, lr_scheduler.StepLR(optimizer, 100))


@FOURTH.correct
def float32_adapter_on_a_bfloat16_model(wrap):
    base, adapter = mlp().bfloat16().requires_grad_(False), mlp()
    nn.init.zeros_(adapter.head.weight)
    optimizer = wrap(AdamW(adapter.parameters(), 1e-5), nn.ModuleList([base, adapter]))
    _in_bfloat16(optimizer, lambda x: base(x) + adapter(x.float()), 40)


@FOURTH.correct
def bfloat16_with_master_weights(wrap):
    model = copy.deepcopy(master := mlp()).bfloat16()
    optimizer = wrap(adam(master, 1e-5), model)
    for x, y in classes():
        model.zero_grad()
        F.cross_entropy(model(x.bfloat16()), y).backward()
        for kept, used in zip(master.parameters(), model.parameters(), strict=True):
            kept.grad = used.grad.float()
        optimizer.step()
        model.load_state_dict(master.state_dict())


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


def _on_two_ranks(train):
    FOURTH.append(Program(train.__name__, functools.partial(_spawn, train), None, "", True))
    return train


@_on_two_ranks
def ddp_with_accumulation_under_no_sync(wrap, net):
    optimizer = wrap(adam(ddp := DistributedDataParallel(net, gradient_as_bucket_view=True)), ddp)
    for index, (x, y) in enumerate(classes(80)):
        with contextlib.nullcontext() if index % 2 else ddp.no_sync():
            F.cross_entropy(ddp(x), y).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


@_on_two_ranks
def gradients_averaged_by_hand(wrap, net):
    optimizer = wrap(adam(net), net, process_group=distributed.group.WORLD)
    for x, y in classes():
        optimizer.zero_grad()
        (F.cross_entropy(net(x), y) / 2).backward()
        for param in net.parameters():
            distributed.all_reduce(param.grad)
        optimizer.step()


@_on_two_ranks
def zero_redundancy_optimizer(wrap, net):
    ddp = DistributedDataParallel(net)
    optimizer = wrap(ZeroRedundancyOptimizer(ddp.parameters(), Adam, lr=0.01), ddp)
    for x, y in classes():
        descend(optimizer, F.cross_entropy(ddp(x), y))


@_on_two_ranks
def fully_sharded(wrap, net):
    optimizer = wrap(adam(fully_shard(net, mesh=init_device_mesh("cpu", (2,)))), net)
    for x, y in classes():
        descend(optimizer, F.cross_entropy(net(x), y))


@_on_two_ranks
def tensor_parallel_on_one_batch(wrap, _):
    torch.manual_seed(0)
    plan = {"body": parallel.ColwiseParallel(), "head": parallel.RowwiseParallel()}
    net = parallel.parallelize_module(mlp(), init_device_mesh("cpu", (2,)), plan)
    optimizer = wrap(adam(net), net)
    for x, y in classes():
        descend(optimizer, F.cross_entropy(net(x), y))

"""Ranks whose weights drift apart, and correct ways to train on two ranks."""

import contextlib

from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Adam

from benchmarks.loops.harness import mistaken
from benchmarks.loops.parts import adam, classes, descend
from benchmarks.loops.ranks import correct_on_two_ranks, train_under_ddp


@mistaken(".module", is_slow=True)
def ddp_bypassed(wrap):
    train_under_ddp(wrap, bypasses_from=0)


@mistaken(".module", is_slow=True)
def ddp_bypassed_from_step_34(wrap):
    train_under_ddp(wrap, bypasses_from=34)


@mistaken("inside the DDP wrapper", is_slow=True)
def head_outside_ddp(wrap):
    train_under_ddp(wrap, has_outside_head=True)


@correct_on_two_ranks(held_out_in=3)
def ddp_with_accumulation_under_no_sync(wrap, net):
    optimizer = wrap(adam(ddp := DistributedDataParallel(net, gradient_as_bucket_view=True)), ddp)
    for index, (x, y) in enumerate(classes(80)):
        with contextlib.nullcontext() if index % 2 else ddp.no_sync():
            F.cross_entropy(ddp(x), y).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


@correct_on_two_ranks(held_out_in=3)
def gradients_averaged_by_hand(wrap, net):
    optimizer = wrap(adam(net), net, process_group=distributed.group.WORLD)
    for x, y in classes():
        optimizer.zero_grad()
        (F.cross_entropy(net(x), y) / 2).backward()
        for param in net.parameters():
            distributed.all_reduce(param.grad)
        optimizer.step()


@correct_on_two_ranks(held_out_in=3)
def zero_redundancy_optimizer(wrap, net):
    ddp = DistributedDataParallel(net)
    optimizer = wrap(ZeroRedundancyOptimizer(ddp.parameters(), Adam, lr=0.01), ddp)
    for x, y in classes():
        descend(optimizer, F.cross_entropy(ddp(x), y))


@correct_on_two_ranks(held_out_in=3)
def fully_sharded(wrap, net):
    optimizer = wrap(adam(fully_shard(net, mesh=init_device_mesh("cpu", (2,)))), net)
    for x, y in classes():
        descend(optimizer, F.cross_entropy(net(x), y))

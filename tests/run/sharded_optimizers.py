"""On each of two ranks: optimizers that step shards, each watched in a folder of its own."""

import json
import sys
from pathlib import Path

import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from tests.run.programs import as_bytes, loss_on, make_loader, seeded, watch


def make_model():
    return nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 1))


def batches():
    return make_loader(sampler=range(dist.get_rank(), 40, 2))


def norm_of(model):
    return nn.utils.get_total_norm([param.grad for param in model.parameters()]).item()


def train(model, optimizer):
    norms = []
    for batch in batches():
        optimizer.zero_grad()
        loss_on(model, batch).backward()
        norms.append(norm_of(model))
        optimizer.step()
    return norms


def zero_redundancy():
    model = DistributedDataParallel(make_model())
    return train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW))


def fsdp1():
    model = FullyShardedDataParallel(make_model(), device_id=torch.device("cpu"))
    return train(model, torch.optim.AdamW(model.parameters()))


def master_copies(shares):
    """With two shares it is Megatron's distributed optimizer."""
    model, norms, own = DistributedDataParallel(make_model()), [], dist.get_rank() % shares
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    optimizer = torch.optim.AdamW([master := flat.chunk(shares)[own].clone()])
    for batch in batches():
        model.zero_grad()
        loss_on(model, batch).backward()
        norms.append(norm_of(model))
        master.grad = torch.cat([p.grad.flatten() for p in model.parameters()]).chunk(shares)[own]
        optimizer.step()
        dist.all_gather_object(parts := [None, None], master)
        nn.utils.vector_to_parameters(torch.cat(parts[:shares]), model.parameters())
    return norms


PROGRAMS = {
    "zero_redundancy": zero_redundancy,
    "fsdp1": fsdp1,
    "whole_copies": lambda: master_copies(1),
    "shares_of_copies": lambda: master_copies(2),
}

if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name, program in PROGRAMS.items():
        expected = as_bytes(seeded(program))
        run = watch(program, Path(sys.argv[1], name))
        assert as_bytes(run.result) == expected
        if dist.get_rank() == 0:
            Path(sys.argv[1], f"{name}.json").write_text(json.dumps([run.result, run.said]))
    dist.destroy_process_group()

"""Run by `make test-horovod`."""

import copy
import math

import horovod.torch as hvd
import pytest
import torch
from torch import nn

from pymonitor import MonitoredOptimizer, Policy, TrainingDiverged

hvd.init()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
inner = hvd.DistributedOptimizer(torch.optim.AdamW(model.parameters()), model.named_parameters())
optimizer = MonitoredOptimizer(inner, model, policy=Policy(max_consecutive_skips=3))
hvd.broadcast_optimizer_state(optimizer, root_rank=0)
assert optimizer.summary()["steps"] == 0


def step(poisoned_rank=None):
    batches = torch.randn(2, 16, 4)
    if poisoned_rank is not None:
        batches[poisoned_rank, 0, 0] = math.nan
    twin = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    twin.load_state_dict(model.state_dict())
    mean_loss = sum(twin(batch).square().mean() for batch in batches) / 2
    mean_loss.backward()
    optimizer.zero_grad(set_to_none=True)
    loss = model(batches[hvd.rank()]).square().mean()
    loss.backward()
    optimizer.step(loss=loss)
    norm = nn.utils.get_total_norm([param.grad for param in twin.parameters()])
    return optimizer.last_step(), mean_loss.item(), norm.item()


for _ in range(10):
    record, loss, norm = step()
    assert (record.loss, record.grad_norm) == pytest.approx((loss, norm), rel=1e-5)

before = copy.deepcopy(model.state_dict())
record, _, _ = step(poisoned_rank=1)
assert (record.action, record.reason, record.ranks) == ("skip", "nonfinite_loss", (1,))
torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
assert step()[0].action != "skip"

step(poisoned_rank=0)
step(poisoned_rank=0)
with pytest.raises(TrainingDiverged, match="3 steps in a row were skipped, from step 12"):
    step(poisoned_rank=0)

weights = hvd.allgather(nn.utils.parameters_to_vector(model.parameters()).detach()[None])
assert weights.isfinite().all()
assert torch.equal(weights[0], weights[1])
print(f"rank {hvd.rank()} passed: {optimizer.summary()}")

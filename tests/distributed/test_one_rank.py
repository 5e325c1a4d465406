"""DDP and FSDP2 in a world of one, which is all that NCCL allows on one card."""

import contextlib
import math
from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from pymonitor import MonitoredOptimizer, Policy
from pymonitor.distributed import groups
from pymonitor.model import shards
from tests.support import loss_on, make_batch, make_norm_model, set_gradients, train_step

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

LAYOUTS = {
    "DDP": lambda model, device: DistributedDataParallel(model),
    "FSDP2": lambda model, device: fully_shard(model, mesh=init_device_mesh(device.type, (1,))),
}


@pytest.fixture(scope="module", autouse=True)
def _world_of_one(device):
    backend = "nccl" if device.type == "cuda" else "gloo"
    with pytest.MonkeyPatch.context() as patch:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            patch.setenv(name, "lo")
        # Left alone, one rank makes no collective.
        patch.setattr(
            groups,
            "find_group",
            lambda optimizer, model, parameters, choice: (
                None if choice == "local" else dist.group.WORLD
            ),
        )
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        yield
        dist.destroy_process_group()


@contextlib.contextmanager
def no_waits(device):
    """On a card, the body has to return while the work queued before it is still running."""
    if device.type != "cuda":
        yield
        return
    torch.cuda._sleep(1_000_000_000)
    (awake := torch.cuda.Event()).record()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not awake.query()


def monitored(model, **arguments):
    inner = torch.optim.AdamW(model.parameters(), eps=0.01)
    return MonitoredOptimizer(inner, model, policy=Policy(max_norm=0.2), **arguments)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_step_makes_one_collective_and_no_wait(device, layout):
    model, alone = LAYOUTS[layout](make_norm_model(device), device), make_norm_model(device)
    optimizer, reference = monitored(model), monitored(alone, process_group="local")
    pixels = [None, None, None, math.nan, None]
    for step, pixel in enumerate(pixels):
        train_step(alone, reference, batch := make_batch(step, pixel).to(device))
        if step < 2:  # the ranks meet, and the driver loads the kernels
            train_step(model, optimizer, batch)
            continue
        optimizer.zero_grad()
        (loss := loss_on(model, batch)).backward()
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy, no_waits(device):
            optimizer.step(loss=loss)
        (call,) = spy.call_args_list
        assert (call.args[0].device, call.kwargs["group"]) == (device, dist.group.WORLD)
        record, expected = optimizer.last_step(), reference.last_step()
        assert record.action == expected.action == ("clip" if pixel is None else "skip")
        assert record.grad_norm == pytest.approx(expected.grad_norm, rel=1e-5, nan_ok=True)
    assert optimizer.sync_free
    torch.testing.assert_close(
        [*map(shards.local, model.parameters()), *model.buffers()],
        [*alone.parameters(), *alone.buffers()],
    )


@pytest.mark.parametrize("optimizer_type", [torch.optim.AdamW, torch.optim.SGD])
def test_no_message_holds_a_nan_and_the_records_still_do(device, optimizer_type):
    """Under TORCH_NCCL_NAN_CHECK=1, a collective that is given one ends the job."""
    model, records, all_reduce = (
        DistributedDataParallel(make_norm_model(device)),
        [],
        dist.all_reduce,
    )
    optimizer = MonitoredOptimizer(
        optimizer_type(model.parameters()), model, sinks=[records.append]
    )

    def checked(message, group):
        assert not message.isnan().any()
        all_reduce(message, group=group)

    bad = [math.nan, math.inf, -math.inf]
    with mock.patch.object(dist, "all_reduce", checked), optimizer:
        for step in range(14):
            train_step(model, optimizer, make_batch(step).to(device))
        for value in bad:
            set_gradients(model, value)
            optimizer.step(loss=value)
        model.module[0].weight.data[0, 0] = math.nan
        set_gradients(model, 1)
        while optimizer.last_step().step < 100:  # which measures the weights
            optimizer.step()
    assert [record.loss for record in records[14:17]] == pytest.approx(bad, nan_ok=True)
    norms = [record.grad_norms["0.weight"] for record in records[14:17]]
    assert norms == pytest.approx(list(map(abs, bad)), nan_ok=True)
    assert math.isnan(records[100].weight_norms["0.weight"])


def test_verdict_is_of_what_the_collective_delivers(device):
    model = DistributedDataParallel(make_norm_model(device))
    optimizer, all_reduce, sums = monitored(model), dist.all_reduce, []

    def deliver_the_first_sum(message, group):
        all_reduce(message, group=group)
        sums.append(message.clone())
        message.copy_(sums[0])

    set_gradients(model, 0.1)
    optimizer.step()  # the ranks meet, in a collective of another size
    with mock.patch.object(dist, "all_reduce", deliver_the_first_sum):
        for norm in (0.05, 0.15):
            set_gradients(model, norm)
            optimizer.step()
    assert optimizer.last_step().grad_norm == pytest.approx(0.05)

"""Several ranks, each with an emulated device. test_ranks.py runs this file on every rank."""

import contextlib
import math
import os
from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from pymonitor import MonitoredOptimizer, Policy, TrainingDiverged
from pymonitor.backends import self_check
from pymonitor.backends.base import HALT_LAG
from tests.device.card import Card
from tests.device.script import SCRIPT, ScriptedRun, assert_same_result
from tests.distributed.fixtures import assert_same_on_every_rank, world  # noqa: F401
from tests.run.programs import watch
from tests.simt.stand_in import emulated_cuda

RANK = int(os.environ["RANK"])


@pytest.fixture
def card():
    """As with NCCL, a collective on the device runs in its turn on the current stream."""
    real = dist.all_reduce

    def all_reduce(tensor, **arguments):
        if tensor.is_cuda:
            torch.cuda.current_stream(tensor.device).enqueue(lambda: real(tensor, **arguments))
        else:
            real(tensor, **arguments)

    with (
        emulated_cuda() as runtime,
        Card(runtime).in_use() as card,
        mock.patch.multiple(dist, all_reduce=all_reduce, get_backend_config=lambda _: "cuda:nccl"),
    ):
        yield card


def test_same_result_as_the_host_with_no_read(card):
    script = [(1, 1.0), *(SCRIPT if RANK else [(1, 1.5)] * len(SCRIPT))]
    arguments = {"script": script, "process_group": dist.group.WORLD}
    host = ScriptedRun("cpu", **arguments).play()
    expected = host.result()
    run = ScriptedRun(card.device, **arguments).play(stop=1)
    with card.no_reads():
        run.play(start=1)
    assert run.optimizer.sync_free
    assert_same_result(run.result(), expected)
    assert [r.ranks for r in run.records] == [r.ranks for r in host.records]
    assert run.records[1].ranks == (1,)
    assert_same_on_every_rank([(r.action, r.grad_norm, r.loss) for r in run.records])


@pytest.mark.parametrize("obstacle", ["foreach", "no kernels"])
def test_ranks_raise_together_though_one_must_wait_and_one_flushes(card, obstacle):
    script = [(1, 1.0), (math.nan if RANK else 1, 1.0), *[(1, 1.0)] * (HALT_LAG + 1)]
    if RANK and obstacle == "no kernels":
        self_check._obstacles[card.device] = "the driver is too old"
    run = ScriptedRun(
        card.device,
        lambda params: torch.optim.AdamW(params, foreach=bool(RANK) or None),
        script,
        policy=Policy(on_nonfinite="raise"),
        process_group=dist.group.WORLD,
    ).play(stop=5)
    if RANK == 0:
        with pytest.raises(TrainingDiverged):
            run.optimizer.flush()
    run.play(5, 1 + HALT_LAG)
    with pytest.raises(TrainingDiverged, match="step 1 was skipped"):
        run.step(1 + HALT_LAG)
    assert run.play(2 + HALT_LAG).optimizer.summary()["applied"] == 2


def test_shards_are_clipped_and_skipped_together_with_no_read(card):
    """Rank r holds row r of a parameter, as under FSDP2, whose hooks cannot run on the emulator."""
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")

    def sharded(value):
        return DTensor.from_local(torch.full((1, 4), value, device=card.device), mesh, [Shard(0)])

    param = torch.nn.Parameter(sharded(1.0))
    optimizer = MonitoredOptimizer(torch.optim.AdamW([param]), policy=Policy(max_norm=1))
    gradients = [sharded(value) for value in (0.0, math.nan if RANK else 1.0, 1.5 + RANK / 2)]
    for step, param.grad in enumerate(gradients):
        with card.no_reads() if step else contextlib.nullcontext():
            optimizer.step()
    assert optimizer.sync_free
    assert (optimizer.summary()["skipped"], optimizer.last_step().grad_norm) == (1, 5)
    assert param.grad.to_local().tolist() == [[pytest.approx(0.3 + RANK / 10)] * 4]
    assert optimizer.state[param]["step"].item() == 2


@pytest.mark.parametrize("guards", [False, True])
def test_unchanged_program_is_not_made_to_read(card, tmp_path, guards):
    def program():
        weight = torch.nn.Parameter(torch.ones(4, device=card.device))
        optimizer = torch.optim.AdamW([weight], fused=True)
        with card.no_reads():
            for step in range(12):
                optimizer.zero_grad()
                (weight.square().sum() + (math.nan if RANK and step == 5 else RANK)).backward()
                optimizer.step()
        return optimizer.state[weight]["step"].item()

    run = watch(program, tmp_path, guards=guards)
    assert run.result == (11 if guards else 12)
    assert not any(words in run.said for words in ("no longer", "missed", "did not"))

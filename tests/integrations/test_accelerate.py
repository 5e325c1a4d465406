import math

import pytest
import torch

from pymonitor import MonitoredOptimizer, track
from tests.support import (
    Run,
    assert_bit_identical,
    loss_on,
    make_batch,
    make_norm_model,
    only,
    read_lines,
)

pytestmark = pytest.mark.slow


class Loop:
    def __init__(self, device, precision="no", **arguments):
        from accelerate import Accelerator
        from accelerate.state import AcceleratorState

        AcceleratorState._reset_state(reset_partial_state=True)
        self.accelerator = Accelerator(
            cpu=device.type == "cpu", mixed_precision=precision, gradient_accumulation_steps=2
        )
        if precision == "fp16":
            assert self.accelerator.native_amp or device.type == "cpu"  # where it turns fp16 off
            self.accelerator.native_amp = True
            self.accelerator.scaler = torch.amp.GradScaler(device.type, 256)
        model = make_norm_model()  # on the CPU until `prepare`, as in most programs
        self.monitor = MonitoredOptimizer(torch.optim.AdamW(model.parameters()), model, **arguments)
        self.model, self.optimizer = self.accelerator.prepare(model, self.monitor)

    def train(self, seeds):
        losses = []
        for seed in track(seeds, self.optimizer, progress=False):
            with self.accelerator.accumulate(self.model):
                batch = make_batch(seed, math.nan if seed == 4 else None)
                loss = loss_on(self.model, batch.to(self.accelerator.device))
                self.accelerator.backward(loss)
                self.monitor.observe(loss / 2)
                self.optimizer.step()
                self.optimizer.zero_grad()
                losses.append(loss.item())
        return losses


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_one_verdict_for_each_accumulated_step(device, precision):
    loop = Loop(device, precision)
    losses = loop.train(range(8))
    assert (loop.monitor.summary()["steps"], loop.monitor.summary()["skipped"]) == (4, 1)
    assert loop.monitor.last_step().loss == pytest.approx(sum(losses[-2:]) / 2)
    assert loop.monitor.last_step().grad_norm < 10
    assert loop.monitor.sync_free
    assert all(value.isfinite().all() for value in loop.model.state_dict().values())


def test_resume(device, tmp_path):
    first = Loop(device, log_dir=tmp_path)
    first.train(range(6))
    first.accelerator.save_state(tmp_path / "state")
    first.train(range(6, 10))
    first.monitor.close()
    assert all("event" not in line for line in read_lines(tmp_path))
    second = Loop(device)
    second.accelerator.load_state(tmp_path / "state")
    second.train(range(6, 10))
    assert second.monitor.summary() == first.monitor.summary()
    assert_bit_identical(second.model.state_dict(), first.model.state_dict())


def test_overflow_is_known_wherever_that_takes_no_wait(device):
    loop, flags = Loop(device, "fp16"), []
    for first_seed in (0, 4, 6):
        loop.train(range(first_seed, first_seed + 2))
        flags.append(loop.optimizer.step_was_skipped)
    assert flags == [False, device.type == "cpu", False]


@pytest.mark.parametrize("dispatches", [False, True])
def test_track_names_samples_under_a_prepared_loader(dispatches):
    from accelerate import PartialState, skip_first_batches
    from accelerate.data_loader import prepare_data_loader

    PartialState(cpu=True)
    data, run = torch.randn(64, 4), Run()
    data[[1, 41]] = math.nan
    options = {"put_on_device": True, "dispatch_batches": dispatches}
    loader = prepare_data_loader(torch.utils.data.DataLoader(data, 4), **options)
    for batch in track(skip_first_batches(loader, 2), run.optimizer, progress=False):
        run.step(loss=batch.square().mean())
    assert only(run.optimizer.findings(), "bad_samples").evidence["indices"] == [41]

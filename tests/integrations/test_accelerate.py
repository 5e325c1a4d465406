import math

import pytest
import torch

from pymonitor import MonitoredOptimizer, track
from tests.support import assert_bit_identical, loss_on, make_batch, make_norm_model, read_lines

pytestmark = pytest.mark.slow


class Loop:
    def __init__(self, precision="no", scaled=False, **arguments):
        from accelerate import Accelerator
        from accelerate.state import AcceleratorState

        AcceleratorState._reset_state(reset_partial_state=True)
        self.accelerator = Accelerator(
            cpu=True, mixed_precision=precision, gradient_accumulation_steps=2
        )
        if scaled:
            self.accelerator.scaler = torch.amp.GradScaler("cpu")  # it makes none for a CPU
        model = make_norm_model()
        self.monitor = MonitoredOptimizer(torch.optim.AdamW(model.parameters()), model, **arguments)
        self.model, self.optimizer = self.accelerator.prepare(model, self.monitor)

    def train(self, seeds):
        losses = []
        for seed in track(seeds, self.optimizer, progress=False):
            with self.accelerator.accumulate(self.model):
                loss = loss_on(self.model, make_batch(seed, math.nan if seed == 4 else None))
                self.accelerator.backward(loss)
                self.monitor.observe(loss / 2)
                self.optimizer.step()
                self.optimizer.zero_grad()
                losses.append(loss.item())
        return losses


@pytest.mark.parametrize("arguments", [{}, {"precision": "bf16"}, {"scaled": True}])
def test_one_verdict_for_each_accumulated_step(arguments):
    loop = Loop(**arguments)
    losses = loop.train(range(8))
    assert (loop.monitor.summary()["steps"], loop.monitor.summary()["skipped"]) == (4, 1)
    assert loop.monitor.last_step().loss == pytest.approx(sum(losses[-2:]) / 2)
    assert loop.monitor.last_step().grad_norm < 10
    assert all(value.isfinite().all() for value in loop.model.state_dict().values())


def test_resume(tmp_path):
    first = Loop(log_dir=tmp_path)
    first.train(range(6))
    first.accelerator.save_state(tmp_path / "state")
    first.train(range(6, 10))
    first.monitor.close()
    assert all("event" not in line for line in read_lines(tmp_path))
    second = Loop()
    second.accelerator.load_state(tmp_path / "state")
    second.train(range(6, 10))
    assert second.monitor.summary() == first.monitor.summary()
    assert_bit_identical(second.model.state_dict(), first.model.state_dict())

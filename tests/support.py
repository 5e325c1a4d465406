"""Helpers that the tests share."""

import copy
import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import torch
from torch import nn

from pymonitor import MonitoredOptimizer

ROOT = Path(__file__).parent.parent


def make_model(dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).to(device, dtype)


def set_gradients(model, norm, seed=0):
    """Gives the model's trainable parameters random gradients with this total norm."""
    generator = torch.Generator().manual_seed(seed)
    params = [param for param in model.parameters() if param.requires_grad]
    values = [torch.randn(p.shape, generator=generator, dtype=torch.float64) for p in params]
    total = torch.cat([value.flatten() for value in values]).norm()
    for param, value in zip(params, values, strict=True):
        param.grad = (value * (norm / total)).to(param)


class Run:
    """A small model under a monitor, stepped with gradients of a chosen norm."""

    def __init__(self, optimizer=torch.optim.AdamW, model=None, **arguments):
        self.model = make_model() if model is None else model
        self.inner = optimizer(self.model.parameters())
        self.optimizer = MonitoredOptimizer(self.inner, self.model, **arguments)
        self.steps = 0

    def step(self, norm=1.0, loss=1.0, poison=None):
        """`poison` replaces one element of the gradient of `2.weight`."""
        set_gradients(self.model, norm, self.steps)
        if poison is not None:
            self.model[2].weight.grad[1, 2] = poison
        self.steps += 1
        self.optimizer.step(loss=loss)
        return self.optimizer.last_step()

    def settle(self, steps=30):
        for _ in range(steps):
            self.step()
        return self

    def snapshot(self):
        return snapshot(self.model, self.inner)


def snapshot(model, optimizer):
    return copy.deepcopy((dict(model.state_dict()), optimizer.state_dict()["state"]))


def assert_bit_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def read_lines(folder):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    text = (Path(folder) / "steps.jsonl").read_text()
    return [json.loads(line, parse_constant=refuse) for line in text.splitlines()]


def read_steps(folder):
    return [line for line in read_lines(folder) if "step" in line]


def read_events(folder):
    """Tag to (step, value) pairs, as TensorBoard's own loader shows them."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    accumulator = EventAccumulator(str(folder), size_guidance={"tensors": 0})
    accumulator.Reload()
    return {
        tag: [(e.step, make_ndarray(e.tensor_proto).item()) for e in accumulator.Tensors(tag)]
        for tag in accumulator.Tags()["tensors"]
    }


def python_command(source, *arguments):
    return [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]


def run_python(source, *arguments, env=(), check=True, timeout=100):
    result = subprocess.run(
        python_command(source, *arguments),
        cwd=ROOT,
        env={**os.environ, **dict(env)},
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert not check or result.returncode == 0, result.stderr
    return result


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def make_norm_model(device="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1)).to(device)


def make_batch(seed, pixel=None, scale=1):
    """`pixel` replaces one element."""
    batch = scale * torch.randn(16, 4, generator=torch.Generator().manual_seed(seed))
    if pixel is not None:
        batch[3, 1] = pixel
    return batch


def loss_on(model, batch):
    return (model(batch) - batch[:, :1].clamp(-1, 1)).square().mean()


def train_step(model, optimizer, batch):
    optimizer.zero_grad()
    loss = loss_on(model, batch)
    loss.backward()
    optimizer.step(loss=loss)


def codes(findings, at_least="info"):
    order = ["info", "warning", "error"]
    return [f.code for f in findings if order.index(f.severity) >= order.index(at_least)]


def only(findings, code):
    (finding,) = (finding for finding in findings if finding.code == code)
    return finding

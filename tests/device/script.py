"""A scripted run of good, NaN and spike steps, for any device."""

import math

import pytest
import torch

from pymonitor import MonitoredOptimizer
from tests.support import make_model, set_gradients

# The gradient norm and the loss of each step.
SCRIPT = [
    (math.nan, 1.0),
    *((1 + step % 3 / 10, 2 - step / 50) for step in range(40)),
    *((1e4, 1.0), (1, 1.0), (math.inf, 1.0), (1, math.nan), (1, 1e3), (3, 1.0), (0, 1.0), (1, 1.0)),
]
GOOD, BAD = (1, 1.0), (math.nan, 1.0)


class ScriptedRun:
    """Everything that takes a copy from the host is done here, before the first step."""

    def __init__(self, device, make=torch.optim.AdamW, script=SCRIPT, **arguments):
        self.model = make_model(device=device)
        self.params = list(self.model.parameters())
        self.inner = make(self.params)
        self.records = []
        self.optimizer = MonitoredOptimizer(
            self.inner, self.model, sinks=[self.records.append], **arguments
        )
        self.inputs = []
        for step, (norm, loss) in enumerate(script):
            set_gradients(self.model, norm, step)
            self.inputs.append(([p.grad for p in self.params], torch.tensor(loss, device=device)))
        self.optimizer.zero_grad()
        self.loss = torch.zeros((), device=device)

    def step(self, index):
        gradients, loss = self.inputs[index]
        for param, gradient in zip(self.params, gradients, strict=True):
            param.grad = gradient.clone()
        # One buffer that is overwritten at once, as programs do.
        self.optimizer.observe(self.loss.copy_(loss), tokens=self.loss.isfinite().sum())
        self.optimizer.log({"on device": self.loss, "on host": index})
        self.loss.fill_(-1)
        self.optimizer.step()

    def play(self, start=0, stop=None):
        for index in range(len(self.inputs))[start:stop]:
            self.step(index)
        return self

    def result(self):
        assert self.optimizer.flush()
        return {
            "records": [facts_of(record) for record in self.records],
            "summary": self.optimizer.summary(),
            "tensors": (dict(self.model.state_dict()), self.optimizer.state_dict()["state"]),
        }


_VARYING = ("_seconds", "_per_second", "memory_bytes")  # from run to run


def facts_of(record):
    return {
        **{name: getattr(record, name) for name in ("step", "action", "reason")},
        **{f"nonfinite/{name}": count for name, count in record.nonfinite.items()},
        **{tag: value for tag, value in record.scalars().items() if not tag.endswith(_VARYING)},
    }


def _to_rounding(value):
    return pytest.approx(value, rel=1e-5, nan_ok=True) if isinstance(value, float) else value


def assert_same_result(actual, expected):
    assert actual["records"] == [
        {key: _to_rounding(value) for key, value in facts.items()} for facts in expected["records"]
    ]
    assert actual["summary"] == pytest.approx(expected["summary"])
    torch.testing.assert_close(actual["tensors"], expected["tensors"], check_device=False)

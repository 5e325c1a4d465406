"""A small regression that learns within 60 steps, and ways to spoil it."""

import math

import torch
from torch import nn

from pymonitor import MonitoredOptimizer, Policy
from tests.support import snapshot

REWIND, RAISE = Policy(on_divergence="rewind"), Policy(on_divergence="raise")
_MAP = torch.tensor([[1.0], [-2.0], [0.5], [1.5]])


def make_model(norm=False):
    torch.manual_seed(0)
    middle = nn.BatchNorm1d(16) if norm else nn.Identity()
    return nn.Sequential(nn.Linear(4, 16), middle, nn.ReLU(), nn.Linear(16, 1))


def batch_at(step, rank=0):
    generator = torch.Generator().manual_seed(1000 * rank + step)
    inputs = torch.randn(32, 4, generator=generator)
    return inputs, inputs @ _MAP + 0.3 * torch.randn(32, 1, generator=generator)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.02)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


def sgd_in_two_groups(model):
    groups = [{"params": model[0].parameters(), "lr": 0.005}, {"params": model[3].parameters()}]
    return torch.optim.SGD(groups, 0.01, momentum=0.9)


def spoil(tensor, value=math.nan):
    """Through `.data`, so that, like a fault in memory, torch does not see an edit."""
    tensor.data.view(-1)[0] = value


class Training:
    rank = 0

    def __init__(self, make=adamw, policy=REWIND, model=None, **arguments):
        self.model = make_model() if model is None else model
        self.inner = make(self.model)
        self.optimizer = MonitoredOptimizer(self.inner, self.model, policy=policy, **arguments)
        self.steps, self.losses, self.schedulers = 0, [], []
        self.relabel = lambda targets: targets
        self.rate = None  # the one that the optimizer last stepped with
        if not isinstance(self.inner, list):
            self.inner.register_step_pre_hook(self._note_rate)

    def _note_rate(self, optimizer, *_):
        self.rate = optimizer.param_groups[0]["lr"]

    def loss_at(self, step):
        inputs, targets = batch_at(step, self.rank)
        return (self.model(inputs) - self.relabel(targets)).square().mean()

    def until(self, stop):
        while self.steps < stop:
            self.optimizer.zero_grad()
            loss = self.loss_at(self.steps)
            loss.backward()
            self.steps += 1
            self.losses.append(loss.item())
            self.optimizer.step(loss=loss)
            for scheduler in self.schedulers:
                scheduler.step()
        return self

    def until_rewound(self):
        before, limit = self.rewinds, self.steps + 100
        while self.rewinds == before:
            assert self.steps < limit, "there was no rewind"
            self.until(self.steps + 1)
        return self

    def set_rate(self, rate):
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    @property
    def rewinds(self):
        return self.optimizer.summary()["rewinds"]

    @property
    def is_well(self):
        """The noise alone gives 0.09, and an untrained model 7."""
        return all(loss < 0.3 for loss in self.losses[-5:])

    def found(self):
        return [finding for finding in self.optimizer.findings() if finding.code == "rewind"]

    def snapshot(self):
        return snapshot(self.model, self.optimizer)

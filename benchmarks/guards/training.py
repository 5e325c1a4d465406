"""Trains one scenario under one guard."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks.guards.peers import Guard
from benchmarks.guards.scenarios import Scenario


class Outcome(NamedTuple):
    metric: float  # on clean held-out data, in eval mode
    clean_steps_skipped: int


def train(make_scenario: Callable[[], Scenario], guard: Guard, seed: int) -> Outcome:
    torch.manual_seed(seed)
    scenario = make_scenario()
    model = scenario.model
    optimizer = scenario.optimizer(model, scenario.rate)
    step = guard(model, optimizer)
    clean_steps_skipped = 0
    for index, rows in enumerate(scenario.batches):
        optimizer.param_groups[0]["lr"] = scenario.rate_at(index)
        optimizer.zero_grad()
        if step(scenario.loss(model, rows)) and not rows.is_corrupt.any():
            clean_steps_skipped += 1
    with torch.no_grad():
        metric = (scenario.metric or scenario.loss)(model.eval(), scenario.held_out)
    return Outcome(metric.item(), clean_steps_skipped)

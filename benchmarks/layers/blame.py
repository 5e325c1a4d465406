"""Breaks one layer, or none, and counts how often a finding names the right one."""

from collections import Counter
from collections.abc import Callable, Iterator

import torch

from benchmarks.layers.networks import NETWORKS, Task
from pymonitor import MonitoredOptimizer

RAISED_RATE = "One layer's learning rate is raised 300-fold"
SCALED_WEIGHTS = "One layer's weights are multiplied by 30"
ALL_RATES = "Every learning rate is raised 300-fold"
LARGE_BATCH = "One batch has inputs 100 times too large"
OUTCOMES = ("Names that layer first", "Names another", "Names none", "No spike or divergence")


def _blamed(task: Task, fault: str, layer: str | None, at: int) -> list[str] | None:
    """`None` if the loss did not rise."""
    own = list(task.model.get_submodule(layer).parameters()) if layer else []
    inner = torch.optim.AdamW([{"params": [p]} for p in task.model.parameters()], 3e-3)
    with MonitoredOptimizer(inner, task.model) as optimizer:
        for step in range(at + 110):
            for group in inner.param_groups if step == at else ():
                is_own = any(param is group["params"][0] for param in own)
                if fault == ALL_RATES or (is_own and fault == RAISED_RATE):
                    group["lr"] *= 300
                elif is_own:
                    group["params"][0].data *= 30
            optimizer.zero_grad()
            loss = task.loss(-100 if fault == LARGE_BATCH and step == at else 1)
            loss.backward()
            optimizer.step(loss=loss)
    rises = (f for f in optimizer.findings() if f.code in ("loss_spike", "divergence"))
    return next((f.evidence.get("layers", []) for f in rises if f.step >= at - 20), None)


def _outcomes(network: Callable[[], Task], fault: str, seed: int) -> Iterator[str]:
    has_culprit = fault in (RAISED_RATE, SCALED_WEIGHTS)
    for place in range(3):
        torch.manual_seed(10 * seed + place)
        task = network()
        layer = task.layers[place] if has_culprit else None
        names = _blamed(task, fault, layer, at=int(torch.randint(210, 300, ())))
        if names:
            yield OUTCOMES[names[0].rpartition(".")[0] != layer]
        else:
            yield OUTCOMES[3 if names is None else 2]


def rows(seeds: list[int]) -> Iterator[str]:
    yield f"| Fault | {' | '.join(OUTCOMES)} |\n{'|---' * (len(OUTCOMES) + 1)}|"
    for fault in (RAISED_RATE, SCALED_WEIGHTS, ALL_RATES, LARGE_BATCH):
        counts = Counter(
            outcome
            for network in NETWORKS
            for seed in seeds
            for outcome in _outcomes(network, fault, seed)
        )
        yield f"| {fault} | {' | '.join(str(counts[outcome]) for outcome in OUTCOMES)} |"

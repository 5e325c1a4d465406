"""What measuring the weights costs. It is timed directly, being too small to show between runs."""

import time
from collections.abc import Callable, Iterator

import torch

from pymonitor import MonitoredOptimizer
from pymonitor.cli import bench_cases, demo_task

_STEPS = 100  # one of which is sampled


def _row(name: str, optimizer: MonitoredOptimizer, step: Callable[[], object]) -> str:
    checks, spent = optimizer._guard.weight_checks, [0.0]

    def timing(method: Callable[..., None]) -> Callable[..., None]:
        def timed(*args: object) -> None:
            began = time.perf_counter()
            method(*args)
            spent[0] += time.perf_counter() - began

        return timed

    for _ in range(3):  # the first steps are all sampled
        step()
    for method in ("begin", "finish"):
        setattr(checks, method, timing(getattr(checks, method)))
    began = time.perf_counter()
    for _ in range(_STEPS):
        step()
    whole, own = (1e6 * seconds / _STEPS for seconds in (time.perf_counter() - began, spent[0]))
    return f"| {name} | {own:,.1f} | {whole:,.0f} | {own / whole:.2%} |"


def _optimizer_alone(name: str) -> str:
    case = bench_cases.CASES[name]
    gradients = case.gradients(torch.device("cpu"))
    model = torch.nn.ParameterList(map(torch.ones_like, gradients))
    for param, gradient in zip(model, gradients, strict=True):
        param.grad = gradient
    with MonitoredOptimizer(torch.optim.AdamW(model.parameters(), fused=True), model) as optimizer:
        return _row(f"{name}, the optimizer alone", optimizer, lambda: optimizer.step(loss=1.0))


def _whole_step() -> str:
    model, batch = demo_task.Transformer(), demo_task.load(40)[0][0]
    with MonitoredOptimizer(torch.optim.AdamW(model.parameters()), model) as optimizer:

        def train() -> None:
            optimizer.zero_grad()
            (loss := demo_task.loss_on(model, batch)).backward()
            optimizer.step(loss=loss)

        return _row("The demo's transformer, with forward and backward", optimizer, train)


def rows() -> Iterator[str]:
    yield "| Step | Weights, µs a step | Whole step, µs | Share |\n|---|---|---|---|"
    yield _whole_step()
    yield from map(_optimizer_alone, ("gpt2-fp32", "gpt2-bf16", "1000x1024"))

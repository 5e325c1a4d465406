"""A step with the checks over one without, and their share of it, which is far less noisy."""

import time
from collections.abc import Callable, Iterator

import torch

from pymonitor import MonitoredOptimizer
from pymonitor.checks.loop import LoopChecks
from pymonitor.checks.loop.helpers.view import INTERVAL
from pymonitor.cli import bench_cases, demo_task
from pymonitor.cli.bench_timing import Contender, Spread, interleave
from pymonitor.events import Observer

_ROUNDS = 15


def measure() -> Iterator[str]:
    yield "| Step | With over without | Checks, µs | Whole step, µs | Share |"
    yield "|---|---|---|---|---|"
    for name in ("gpt2-fp32", "192x6144", "1000x1024", "mlp"):
        yield _benchmark_row(name, bench_cases.CASES[name])
    model, batch = demo_task.Transformer(), demo_task.load(40)[0][0]
    with MonitoredOptimizer(torch.optim.AdamW(model.parameters()), model) as optimizer:

        def train() -> None:
            optimizer.zero_grad()
            (loss := demo_task.loss_on(model, batch)).backward()
            optimizer.step(loss=loss)

        yield _row("The demo's transformer, with forward and backward", optimizer, train)


def _benchmark_row(name: str, case: bench_cases.Case) -> str:
    model = torch.nn.ParameterList(map(torch.zeros, case.shapes))
    for param, gradient in zip(model, case.gradients(torch.device("cpu")), strict=True):
        param.grad = gradient
    loss = torch.tensor(1.0)
    with MonitoredOptimizer(torch.optim.AdamW(model.parameters(), fused=True), model) as optimizer:
        return _row(name, optimizer, lambda: optimizer.step(loss=loss))


def _row(name: str, optimizer: MonitoredOptimizer, step: Callable[[], object]) -> str:
    for _ in range(INTERVAL + 1):  # the first steps are all looked at
        step()
    observers, real = optimizer._monitor.observers, optimizer._monitor.plug_in("loop")
    muted, timed = Observer(), _Timed(real)
    current = [real]

    def stepping_with(checks: Observer) -> Contender:
        def contender(calls: int) -> None:
            observers.remove(current.pop())
            observers.insert(0, checks)
            current.append(checks)
            for _ in range(calls * INTERVAL):  # so that every sample holds its share of looks
                step()

        return contender

    contenders = {"with": stepping_with(real), "without": stepping_with(muted)}
    samples = interleave(contenders, _ROUNDS, torch.device("cpu"))
    ratio = Spread.of([on / off for on, off in zip(*samples.values(), strict=True)])
    began = time.perf_counter()
    stepping_with(timed)(calls := 4)
    seconds = time.perf_counter() - began, timed.seconds
    whole, checks = (1e6 * each / (calls * INTERVAL) for each in seconds)
    return (
        f"| {name} | {ratio.median:.3f} ({ratio.low:.3f} to {ratio.high:.3f}) | {checks:,.1f} | "
        f"{whole:,.0f} | {checks / whole:.2%} |"
    )


class _Timed(Observer):
    def __init__(self, checks: LoopChecks) -> None:
        self._checks, self.seconds = checks, 0.0

    def on_loss(self, loss: object) -> None:
        self._time(self._checks.on_loss, loss)

    def before_step(self, step: object) -> None:
        self._time(self._checks.before_step, step)

    def after_step(self, step: object, verdict: object) -> None:
        self._time(self._checks.after_step, step, verdict)

    def _time(self, method: Callable[..., None], *args: object) -> None:
        began = time.perf_counter()
        method(*args)
        self.seconds += time.perf_counter() - began

"""Compares tracing with `detect_anomaly`. Name "cases" or "cost" to run only that part."""

import re
import sys
import warnings
from collections.abc import Callable, Iterator

import torch

from benchmarks.tracing import cases
from pymonitor import trace_nonfinite
from pymonitor.cli import demo_task
from pymonitor.cli.bench_timing import Spread, interleave, repeated


def compare() -> Iterator[str]:
    yield "| Case | `trace_nonfinite` | `detect_anomaly` |\n|---|---|---|"
    outcomes = []
    for name, case in cases.CASES.items():
        lines = _traced_line(case), _anomaly_line(case)
        outcomes.append(
            ["nothing" if n is None else "right" if n == case.line else "wrong line" for n in lines]
        )
        yield f"| {name.replace('_', ' ').capitalize()} | {' | '.join(outcomes[-1])} |"
    totals = (f"{column.count('right')} of {len(column)}" for column in zip(*outcomes, strict=True))
    yield f"| **The guilty line** | {' | '.join(totals)} |"


def cost() -> Iterator[str]:
    from transformers import GPT2Config, GPT2LMHeadModel

    demo, batch = demo_task.Transformer(), demo_task.load(40)[0][0]
    yield _ratio("The demo's transformer", demo, lambda: demo_task.loss_on(demo, batch))
    gpt2, tokens = GPT2LMHeadModel(GPT2Config()), torch.randint(50257, (1, 128))
    yield _ratio("GPT-2 124M, 1 x 128 tokens", gpt2, lambda: gpt2(tokens, labels=tokens).loss)


def _traced_line(case: cases.Case) -> int | None:
    with trace_nonfinite() as trace:
        case.run()
    return trace.finding and trace.finding.evidence["line"]


def _anomaly_line(case: cases.Case) -> int | None:
    """The innermost line of the program in the first traceback of a forward call that it prints."""
    with warnings.catch_warnings(record=True) as caught, torch.autograd.detect_anomaly():
        warnings.simplefilter("always")
        try:
            case.run()
        except RuntimeError:
            text = next(str(w.message) for w in caught if "Traceback of forward" in str(w.message))
            return int(re.findall(rf'{re.escape(cases.__file__)}", line (\d+)', text)[-1])
    return None


def _ratio(name: str, model: torch.nn.Module, loss: Callable[[], torch.Tensor]) -> str:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def plain() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    def traced() -> None:
        optimizer.zero_grad()
        with trace_nonfinite(model):
            loss().backward()
        optimizer.step()

    times = interleave(
        {"traced": repeated(traced), "plain": repeated(plain)}, 15, torch.device("cpu")
    )
    ratio = Spread.of([ours / theirs for ours, theirs in zip(*times.values(), strict=True)])
    return (
        f"{name}: {ratio.median:.2f} ({ratio.low:.2f} to {ratio.high:.2f}) times a plain step of "
        f"{1e3 * Spread.of(times['plain']).median:.0f} ms"
    )


PARTS = {"cases": compare, "cost": cost}
warnings.simplefilter("ignore")
for part in sys.argv[1:] or PARTS:
    for line in PARTS[part]():
        print(line, flush=True)

"""Runs a saved batch through the model again, to find where a NaN begins."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pymonitor.capture.contents import Contents, named_arrays
from pymonitor.diagnosis.random_state import random_state_restored
from pymonitor.formats import incidents
from pymonitor.model.naming import unwrapped
from pymonitor.records import Finding
from pymonitor.tracing.trace import trace_nonfinite

LossFunction = Callable[[Any, Any], Tensor]


def replay(path: str | os.PathLike[str], model: nn.Module, loss: LossFunction) -> Finding | None:
    """Runs a saved batch under `trace_nonfinite`.

    The model's weights, gradients and buffers, and the random streams, are left as they were.

    Args:
        path: A file from `incidents` in a run's folder.
        model: With its current weights, in its current mode.
        loss: Called as `loss(model, batch)`, with the batch on the model's device.

    Returns:
        The trace's finding, or `None` if the loss and the gradients are finite.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    devices = [param.device for param in model.parameters()] or [torch.device("cpu")]
    step, batches = incidents.load(path, devices[0])
    for batch in batches:
        with (
            random_state_restored(devices),
            _buffers_restored(model),
            torch.enable_grad(),
            trace_nonfinite(model) as trace,
        ):
            # The trace judges the gradients that are still alive at its end.
            _gradients = _differentiate(unwrapped(model), batch, loss)
        if trace.finding:
            return _with_input(trace.finding, step, batch)
    return None


def _differentiate(model: Any, batch: Any, loss_of: LossFunction) -> list[Tensor | None]:
    loss = loss_of(model, batch)
    if not isinstance(loss, Tensor):
        raise TypeError(f"the loss function must return a tensor, not {type(loss).__name__}")
    params = [param for param in model.parameters() if param.requires_grad]
    if not (params and loss.requires_grad):
        return []
    return list(torch.autograd.grad(loss.sum(), params, allow_unused=True))


def _with_input(finding: Finding, step: int, batch: Any) -> Finding:
    arrays = named_arrays(Contents(batch).tree).items()
    bad = next((n for n, a in arrays if isinstance(a, Tensor) and not a.isfinite().all()), None)
    message = finding.message + (f" The input {bad} is not finite itself." if bad else "")
    return replace(finding, step=step, message=message, evidence={**finding.evidence, "input": bad})


@contextlib.contextmanager
def _buffers_restored(model: nn.Module) -> Iterator[None]:
    saved = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for module, name, buffer, values in saved:
            buffer.data.copy_(values)
            setattr(module, name, buffer)

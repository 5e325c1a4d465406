"""Runs a saved batch through the model again, to find the module where a NaN begins."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pymonitor.diagnosis.finding import found
from pymonitor.formats import incidents
from pymonitor.model.naming import named_modules, unwrapped
from pymonitor.records import Finding
from pymonitor.tracking.contents import Contents, named_arrays
from pymonitor.tracking.random_state import random_state_restored

LossFunction = Callable[[Any, Any], Tensor]


def replay(path: str | os.PathLike[str], model: nn.Module, loss: LossFunction) -> Finding | None:
    """Names the first module whose output or gradient is not finite on a saved batch.

    The model's weights, gradients and buffers, and the random streams, are left as they were.

    Args:
        path: A file from `incidents` in a run's folder.
        model: With its current weights, in its current mode.
        loss: Called as `loss(model, batch)`, with the batch on the model's device.

    Returns:
        A `nonfinite` finding with `module` and `phase` in its evidence, or `None` if all is finite.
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
            torch.compiler.set_stance("force_eager"),
        ):
            fault = _trace(unwrapped(model), batch, loss)
        if fault:
            return _describe(step, batch, *fault)
    return None


def _trace(model: Any, batch: Any, loss_of: LossFunction) -> tuple[str | None, str] | None:
    """The module, or `None` for the loss function, and the phase."""
    forward: list[str] = []
    backward: list[str | None] = []
    running: list[str] = []
    # A tensor that several modules return is next used by what called the outermost.
    users: dict[Tensor, str | None] = {}

    def check_gradient(blame: Callable[[], str | None], gradient: Tensor | None) -> None:
        if gradient is not None and not _is_finite(gradient):
            backward.append(blame())

    def enter(name: str, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        running.append(name)
        # A copy of its own, whose gradient can have come through this module alone.
        copies = [x.clone() if isinstance(x, Tensor) and x.requires_grad else x for x in inputs]
        for copy, original in zip(copies, inputs, strict=True):
            if copy is not original:
                copy.register_hook(functools.partial(check_gradient, lambda: name))
        return tuple(copies)

    def leave(name: str, module: nn.Module, inputs: object, output: object) -> None:
        running.pop()
        for tensor in Contents(output, detach=False).arrays:
            if isinstance(tensor, Tensor):
                if not _is_finite(tensor):
                    forward.append(name)
                if tensor.grad_fn is not None:
                    users[tensor] = running[-1] if running else None
                    blame = functools.partial(users.__getitem__, tensor)
                    tensor.register_hook(functools.partial(check_gradient, blame))

    modules = named_modules(model)
    with contextlib.ExitStack() as hooks:
        for name, module in modules:
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(
                    module.register_forward_pre_hook(functools.partial(enter, name))
                )
                hooks.enter_context(module.register_forward_hook(functools.partial(leave, name)))
        loss = loss_of(model, batch)
    if not isinstance(loss, Tensor):
        raise TypeError(f"the loss function must return a tensor, not {type(loss).__name__}")
    # With a finite loss, infinities on the way are a mask's.
    if not _is_finite(loss):
        return forward[0] if forward else None, "forward"
    owners = {
        p: name for name, m in modules for p in m.parameters(recurse=False) if p.requires_grad
    }
    gradients = torch.autograd.grad(loss.sum(), list(owners), allow_unused=True)
    for name, gradient in zip(owners.values(), gradients, strict=True):
        if gradient is not None and not _is_finite(gradient):
            return backward[0] if backward else name, "backward"
    return None


def _describe(step: int, batch: Any, module: str | None, phase: str) -> Finding:
    where = "the loss function" if module is None else f"the module {module or 'at the top'}"
    what = "output" if phase == "forward" else "gradient"
    message = f"The first non-finite {what} comes from {where}."
    arrays = named_arrays(Contents(batch).tree).items()
    bad_input = next((n for n, a in arrays if isinstance(a, Tensor) and not _is_finite(a)), None)
    if bad_input:
        message += f" The input {bad_input} is not finite itself."
    return found("nonfinite", "warning", step, message, module=module, phase=phase, input=bad_input)


def _is_finite(tensor: Tensor) -> bool:
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    return bool(values.isfinite().all())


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

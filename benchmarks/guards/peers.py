"""Each guard, with its own defaults, as a function that takes a loss and makes the step."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pymonitor import MonitoredOptimizer

# Returns whether the step was skipped, if the guard says.
Step = Callable[[Tensor], bool | None]
Guard = Callable[[nn.Module, Optimizer], Step]


def _clipping(optimizer: Optimizer, clip: Callable[[], object]) -> Step:
    def step(loss: Tensor) -> None:
        loss.backward()
        clip()
        optimizer.step()

    return step


def unguarded(model: nn.Module, optimizer: Optimizer) -> Step:
    return _clipping(optimizer, lambda: None)


def clip_grad_norm(model: nn.Module, optimizer: Optimizer) -> Step:
    return _clipping(optimizer, lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0))


def grad_scaler(model: nn.Module, optimizer: Optimizer) -> Step:
    scaler = torch.amp.GradScaler("cpu")

    def step(loss: Tensor) -> None:
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


def zclip(model: nn.Module, optimizer: Optimizer) -> Step:
    from zclip import ZClip

    clipper = ZClip()
    return _clipping(optimizer, lambda: clipper.step(model))


def autoclip(model: nn.Module, optimizer: Optimizer) -> Step:
    from autoclip.torch import QuantileClip

    return _clipping(optimizer, QuantileClip(model.parameters(), global_threshold=True).step)


def olmo(model: nn.Module, optimizer: Optimizer) -> Step:
    """OLMo's own verdict, carried out as a true skip: its optimizers multiply by 0, NaN and all."""
    from olmo_core.optim import SkipStepOptimizer

    rule = SkipStepOptimizer(model.parameters(), {})

    def step(loss: Tensor) -> None:
        loss.backward()
        rule.latest_loss = loss.detach()
        rule.latest_grad_norm = nn.utils.get_total_norm([p.grad for p in model.parameters()])
        if rule.get_step_factor():
            optimizer.step()

    return step


def pymonitor(model: nn.Module, optimizer: Optimizer) -> Step:
    monitored = MonitoredOptimizer(optimizer, model)

    def step(loss: Tensor) -> bool:
        loss.backward()
        monitored.step(loss=loss)
        return monitored.last_step().action == "skip"

    return step


GUARDS: dict[str, Guard] = {
    "none": unguarded,
    "clip 1.0": clip_grad_norm,
    "GradScaler": grad_scaler,
    "ZClip": zclip,
    "AutoClip": autoclip,
    "OLMo": olmo,
    "pymonitor": pymonitor,
}

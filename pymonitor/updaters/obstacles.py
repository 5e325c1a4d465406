"""When a fused kernel would carry out a verdict wrongly. Each obstacle says what to change."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from pymonitor import _native, torch_internals
from pymonitor.model.optimizer_list import members_of
from pymonitor.model.parameters import Parameters
from pymonitor.model.views import view_all
from pymonitor.updaters.inner import InnerOptimizer, is_unchosen
from pymonitor.updaters.kernels import PLAIN_TYPES, GroupTensors

# Others, and subclasses with a step of their own, ignore found_inf and would apply a NaN.
_FUSED_OPTIMIZERS = (Adam, AdamW, SGD, Adagrad)
_FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def fixed_obstacle(
    optimizer: Optimizer, parameters: Parameters, device: torch.device
) -> str | None:
    """One that lasts until the parameters or their device change."""
    if parameters.has_duplicates:
        return "a parameter is listed twice in the optimizer. List it once"
    obstacles = (_kind_obstacle(member, parameters, device) for member in members_of(optimizer))
    return next(filter(None, obstacles), None)


def _kind_obstacle(
    optimizer: Optimizer, parameters: Parameters, device: torch.device
) -> str | None:
    name = optimizer.__class__.__name__
    if optimizer.__class__ not in _FUSED_OPTIMIZERS:
        return (
            f"{name} cannot skip a step on the device. Only torch's own Adam, AdamW, SGD and "
            "Adagrad can"
        )
    if optimizer.__class__ is Adagrad and not torch_internals.has_fused_adagrad(device):
        return "this torch has no fused Adagrad for the device. Upgrade to 2.12 or newer"
    if parameters.has_dtensors and optimizer.__class__ not in (Adam, AdamW):
        return f"torch has no fused {name} for DTensors. Use Adam or AdamW"
    return None


def settings_obstacle(inner: InnerOptimizer, parameters: Parameters) -> str | None:
    for optimizer in inner.with_members:
        if not inner.is_inside_step and torch_internals.has_patched_step(optimizer):
            name = optimizer.__class__.__name__
            return f"the step method of {name} has been replaced. Patch the wrapper's instead"
        if torch_internals.has_step_hooks(optimizer):
            return "step hooks must not fire on a skipped step. Call them after step() instead"
    stop = 0
    for member in inner.members:
        for group in member.param_groups:
            start, stop = stop, stop + len(group["params"])
            meshes = parameters.meshes[start:stop] if parameters.has_dtensors else []
            if obstacle := _group_obstacle(member, group, meshes):
                return obstacle
    return None


def _group_obstacle(optimizer: Optimizer, group: dict[str, Any], meshes: list[Any]) -> str | None:
    if not (group["fused"] or is_unchosen(group)):
        name = optimizer.__class__.__name__
        return f"{name} was given foreach= or fused=False. Leave both out, or pass fused=True"
    if group["differentiable"]:
        return "a differentiable step cannot be fused"
    rate = group["lr"]
    is_tensor = type(rate) is not float and isinstance(rate, Tensor)
    if is_tensor and not (rate.is_cpu or rate.dtype == torch.float32):
        return "a learning rate on the device must be float32"
    for value in (group["weight_decay"], group.get("momentum", 0.0), *group.get("betas", ())):
        if type(value) is not float and isinstance(value, Tensor):
            return "fused steps read betas, momentum and weight decay on the host. Pass numbers"
    if meshes and meshes.count(meshes[0]) < len(meshes):
        return "a parameter group mixes meshes, or DTensors and plain tensors. Split it"
    return None


def tensor_obstacle(groups: list[GroupTensors], parameters: Parameters) -> str | None:
    for part in groups:
        if (index := part.fit.first_unfit) >= 0:
            companions = {"gradient": part.gradients, **part.moments}
            held = {key: column[index] for key, column in companions.items()}
            return f"{parameters.name_of[part.params[index]]} {_misfit(part.weights[index], held)}"
        if not part.fit.is_complete and part.group.get("dampening"):
            return "SGD with dampening treats its first step apart. Later steps do not wait"
    return None


def _misfit(param: Tensor, companions: dict[str, Any]) -> str:
    """Puts into words what check_fused_fit in csrc/bindings/fused.cpp has found."""
    if companions["gradient"].layout != torch.strided:
        return "has a sparse gradient, which fused steps cannot take"
    if param.dtype not in _FUSED_DTYPES:
        return f"is {param.dtype}, which fused steps cannot take"
    if type(param) not in PLAIN_TYPES:
        return f"is a {type(param).__name__}, which fused steps may not take"
    if not view_all([param], str).is_plain:
        return "has gaps in memory. Make it contiguous"
    for key, value in companions.items():
        if (
            value is not None
            and _native.FusedFit([param], [[value]], [], PLAIN_TYPES).first_unfit == 0
        ):
            return f"differs from its {key} in device, dtype or memory format. Make them agree"
    return "has a step counter that is not a tensor"

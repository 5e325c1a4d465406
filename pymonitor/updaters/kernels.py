"""Calls torch's fused kernels as its optimizers do, without their Python for each tensor.

The lists are taken anew from the optimizer on every step. So no change to its groups, state or
settings can be missed, and state that a program has offloaded is not kept alive.
"""

from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adagrad, Optimizer

from pymonitor import _native, torch_internals
from pymonitor.model.parameters import Parameters
from pymonitor.model.table import TensorTable
from pymonitor.records import EMPTY

PLAIN_TYPES = (nn.Parameter, Tensor)


class GroupTensors(NamedTuple):
    """A group's parameters that have a gradient, and this rank's share of their tensors."""

    optimizer: Optimizer
    group: dict[str, Any]
    params: list[Tensor]
    weights: list[Tensor]
    gradients: list[Any]
    moments: dict[str, list[Any]]  # by their key in the state, with `None` for a missing one
    counters: list[Any]
    fit: _native.FusedFit


def gather(
    members: Sequence[Optimizer], parameters: Parameters, table: TensorTable
) -> list[GroupTensors]:
    gathered, stop = [], 0
    as_local = torch_internals.local_tensors if parameters.has_dtensors else list
    for optimizer in members:
        for group in optimizer.param_groups:
            start, stop = stop, stop + len(group["params"])
            params, gradients = parameters.tensors[start:stop], table.gradients[start:stop]
            if table.views.has_absent:
                params = [p for p, g in zip(params, gradients, strict=True) if g is not None]
                gradients = [gradient for gradient in gradients if gradient is not None]
            states = list(map(optimizer.state.get, params, repeat(EMPTY)))
            moments = {}
            for key in _moment_keys(optimizer, group):
                moments[key] = as_local(map(dict.get, states, repeat(key)))
            has_counters = optimizer.__class__ is not SGD
            counters = list(map(dict.get, states, repeat("step"))) if has_counters else []
            weights = as_local(params)
            fit = _native.FusedFit(weights, [gradients, *moments.values()], counters, PLAIN_TYPES)
            gathered.append(
                GroupTensors(optimizer, group, params, weights, gradients, moments, counters, fit)
            )
    return gathered


def can_launch(groups: list[GroupTensors]) -> bool:
    """New state, and rates that are tensors, are left to the optimizer."""
    for part in groups:
        is_plain = part.fit.is_complete and type(part.group["lr"]) in (float, int)
        if not (is_plain and torch_internals.is_known_step(part.optimizer.__class__.step)):
            return False
    return True


def launch(
    optimizer: Optimizer,
    groups: list[GroupTensors],
    found_inf: Tensor | None,
    grad_scale: Tensor | None,
) -> None:
    """Call it through `torch_internals.run_as_step`."""
    for part in groups:
        if part.optimizer is not optimizer:
            continue
        columns = [part.weights, part.gradients, *part.moments.values(), part.counters]
        for same_dtype in (
            [columns] if part.fit.has_one_dtype else torch_internals.group_by_dtype(columns)
        ):
            if same_dtype[0]:
                _launch_kernel(optimizer, part.group, same_dtype, found_inf, grad_scale)


def _moment_keys(optimizer: Optimizer, group: dict[str, Any]) -> tuple[str, ...]:
    if optimizer.__class__ is SGD:
        return ("momentum_buffer",) if group["momentum"] else ()
    if optimizer.__class__ is Adagrad:
        return ("sum",)
    return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]


def _launch_kernel(
    optimizer: Optimizer,
    group: dict[str, Any],
    columns: list[list[Any]],
    found_inf: Tensor | None,
    grad_scale: Tensor | None,
) -> None:
    weights, gradients, *moments, counters = columns
    common = {
        "lr": group["lr"],
        "weight_decay": group["weight_decay"],
        "maximize": group["maximize"],
        "found_inf": found_inf,
        "grad_scale": grad_scale,
    }
    if optimizer.__class__ is SGD:
        own = {name: group[name] for name in ("momentum", "dampening", "nesterov")}
        buffers = moments[0] if moments else []
        torch._fused_sgd_(weights, gradients, buffers, is_first_step=False, **own, **common)
        return
    if found_inf is None:  # the verdict was read on the host
        _native.count_step_on_host(counters)
    else:
        torch._foreach_add_(counters, 1)
    if optimizer.__class__ is Adagrad:
        own = {"eps": group["eps"], "lr_decay": group["lr_decay"]}
        torch._fused_adagrad_(weights, gradients, moments[0], counters, **own, **common)
    else:
        beta1, beta2 = group["betas"]
        own = {"eps": group["eps"], "beta1": beta1, "beta2": beta2, "amsgrad": group["amsgrad"]}
        maxima = moments[2] if group["amsgrad"] else []
        kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
        kernel(weights, gradients, moments[0], moments[1], maxima, counters, **own, **common)
    if found_inf is not None:
        torch._foreach_sub_(counters, [found_inf] * len(counters))

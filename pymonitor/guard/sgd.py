"""What the rule needs to know about SGD, whose steps are as large as its gradients."""

from torch import Tensor
from torch.optim import ASGD, SGD, Optimizer

from pymonitor import devices

# The weights' norm changes slowly after the start, and measuring it is a second pass.
_INTERVAL = 100
_LIKE_SGD = (SGD, ASGD)


def sgd_rate(optimizer: Optimizer) -> float | None:
    """How far a unit gradient moves the weights in the end, or `None` if this is not SGD."""
    if not isinstance(optimizer, _LIKE_SGD):
        return None
    rate = 0.0
    for group in optimizer.param_groups:
        lr, momentum = group["lr"], group.get("momentum", 0)
        if not any(isinstance(v, Tensor) and not devices.is_host(v.device) for v in (lr, momentum)):
            kept = 1 - group["dampening"] if momentum else 1
            rate = max(rate, float(lr) * kept / max(1 - float(momentum), 1e-3))
    return rate


def measures_weights(step: int) -> bool:
    return step < _INTERVAL or step % _INTERVAL == 0

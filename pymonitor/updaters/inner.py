"""Calls the wrapped optimizer's own `step`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from pymonitor.distributed.collectives import is_horovod
from pymonitor.model.optimizer_list import members_of

# The call that updates the weights. `None` is the optimizer's `step` with no arguments, and only
# that may be replaced by a call of its fused kernel.
Update = Callable[[], Any] | None


def update_later() -> None:
    """Stands for an update that the optimizer is in the middle of, and goes on with afterwards."""


class InnerOptimizer:
    """Groups in which the user chose neither `fused` nor `foreach` are fused for the length of a
    step only, so whatever reads or saves them sees the user's own flags.

    Attributes:
        optimizer: See Note [Weak optimizer].
        is_inside_step: Whether we are called from its `step`, so that a patch of that has run.
        has_fused_counters: Whether those groups' step counters are where a fused step needs them.
    """

    def __init__(self, optimizer: Optimizer, is_inside_step: bool) -> None:
        self.optimizer: Any = optimizer
        self.members: tuple[Any, ...] = members_of(optimizer)
        self.with_members = self.members if len(self.members) == 1 else (optimizer, *self.members)
        self.is_inside_step, self.is_horovod = is_inside_step, is_horovod(optimizer)
        self.has_fused_counters = False

    def step(self, update: Update) -> Any:
        """Under the user's own flags."""
        if self.has_fused_counters:
            self.unfuse_counters()
        if not self.is_horovod:
            return (update or self.optimizer.step)()
        with self.optimizer.skip_synchronize():  # the gradients are reduced already
            return (update or self.optimizer.step)()

    def unfuse_counters(self) -> None:
        if self.has_fused_counters:
            _move_counters_to_host(self.optimizer.state, self.optimizer.param_groups)
            self.has_fused_counters = False

    def step_fused(
        self, update: Update, found_inf: Tensor | None, grad_scale: Tensor | None
    ) -> None:
        switched = list(filter(is_unchosen, self.optimizer.param_groups))
        try:
            for group in switched:
                group["fused"] = True
            for member in self.members:
                member.found_inf, member.grad_scale = found_inf, grad_scale
            (update or self.optimizer.step)()
        finally:
            for group in switched:
                group["fused"] = None
            for member in self.members:
                vars(member).pop("found_inf", None)
                vars(member).pop("grad_scale", None)

    def as_if_never_fused(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """A bare optimizer would load the counters where they are, then read each on every step."""
        if not self.has_fused_counters:
            return state_dict
        states = {key: dict(state) for key, state in state_dict["state"].items()}
        _move_counters_to_host(states, state_dict["param_groups"])
        return {**state_dict, "state": states}


def is_unchosen(group: dict[str, Any]) -> bool:
    return group["fused"] is None and group["foreach"] is None


def _move_counters_to_host(states: Any, groups: list[dict[str, Any]]) -> None:
    for group in groups:
        if is_unchosen(group) and not group.get("capturable"):
            for state in (states[p] for p in group["params"] if "step" in states.get(p, ())):
                state["step"] = state["step"].cpu()

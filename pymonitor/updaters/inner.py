"""Calls the wrapped optimizer's own `step`."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from pymonitor.distributed.collectives import is_horovod
from pymonitor.model.optimizer_list import members_of
from pymonitor.torch_internals import has_patched_step


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


NO_ARGUMENTS = Arguments((), {})


class InnerOptimizer:
    """Groups in which the user chose neither `fused` nor `foreach` are fused for the length of a
    step only, so whatever reads or saves them sees the user's own flags.

    Attributes:
        arguments: For the step that is under way.
        may_be_bypassed: Whether its fused kernel may be called in the place of its `step`.
        has_fused_counters: Whether those groups' step counters are where a fused step needs them.
    """

    may_be_bypassed = True

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer: Any = optimizer
        self.members: tuple[Any, ...] = members_of(optimizer)
        self.arguments = NO_ARGUMENTS
        self.has_fused_counters = False
        self._is_horovod = is_horovod(optimizer)

    def finish_reducing(self) -> None:
        if self._is_horovod:
            self.optimizer.synchronize()

    def find_patched(self) -> Optimizer | None:
        """One whose `step` is no longer its class's, and may do anything."""
        return next(filter(has_patched_step, (self.optimizer, *self.members)), None)

    def step(self) -> Any:
        """Under the user's own flags."""
        self.unfuse_counters()
        if not self._is_horovod:
            return self._call()
        with self.optimizer.skip_synchronize():  # the gradients are reduced already
            return self._call()

    def unfuse_counters(self) -> None:
        if self.has_fused_counters:
            _move_counters_to_host(self.optimizer.state, self.optimizer.param_groups)
            self.has_fused_counters = False

    def step_fused(self, found_inf: Tensor | None, grad_scale: Tensor | None) -> None:
        switched = list(filter(is_unchosen, self.optimizer.param_groups))
        try:
            for group in switched:
                group["fused"] = True
            for member in self.members:
                member.found_inf, member.grad_scale = found_inf, grad_scale
            self._call()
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

    def _call(self) -> Any:
        args, kwargs = self.arguments
        return self.optimizer.step(*args, **kwargs)


def is_unchosen(group: dict[str, Any]) -> bool:
    return group["fused"] is None and group["foreach"] is None


def _move_counters_to_host(states: Any, groups: list[dict[str, Any]]) -> None:
    for group in groups:
        if is_unchosen(group) and not group.get("capturable"):
            for state in (states[p] for p in group["params"] if "step" in states.get(p, ())):
                state["step"] = state["step"].cpu()

"""Several optimizers over different parameters, presented as one."""

import itertools
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

from torch.optim import Optimizer

from pymonitor.torch_internals import initialize_base, with_load_hooks, with_state_dict_hooks

# In a state_dict, for what an optimizer saves beside its groups and its parameters' state.
_EXTRAS = "extras"


class OptimizerList(Optimizer):
    """Its groups and state are the members' own objects, so a change through either is seen."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self.members = tuple(members)
        initialize_base(self)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for member in self.members for group in member.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        for member, share in zip(self.members, self._split(groups), strict=True):
            member.param_groups = share

    @property
    def state(self) -> "_State":  # type: ignore[override]
        return _State(self.members)

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """Only those that all have, since a scheduler expects each of them in every group."""
        first, *others = (member.defaults for member in self.members)
        return {key: value for key, value in first.items() if all(key in d for d in others)}

    def __repr__(self) -> str:
        return repr(list(self.members))

    def step(self, *updates: Callable[[], Any] | None) -> None:  # type: ignore[override]
        """Takes for each member the call of its `step` with arguments, or none at all."""
        for member, update in itertools.zip_longest(self.members, updates):
            (update or member.step)()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise TypeError(
            "this wrapper holds several optimizers: call add_param_group on the one that is to "
            "train the group"
        )

    @with_state_dict_hooks
    def state_dict(self) -> dict[str, Any]:
        """In the form of a single optimizer's, which is what trainers and checkpointers expect."""
        joined: dict[str, Any] = {"state": {}, "param_groups": []}
        numbers, extras = itertools.count(), []
        for member in self.members:
            saved = dict(member.state_dict())
            state, groups = saved.pop("state"), saved.pop("param_groups")
            renumbered = {old: next(numbers) for group in groups for old in group["params"]}
            joined["state"] |= {renumbered[k]: v for k, v in state.items() if k in renumbered}
            joined["param_groups"] += [
                {**group, "params": [renumbered[old] for old in group["params"]]}
                for group in groups
            ]
            if shared := {key: value for key, value in state.items() if key not in renumbered}:
                saved["state"] = shared
            extras.append(saved)
        if any(extras):
            joined[_EXTRAS] = extras
        return joined

    @with_load_hooks
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state, groups = state_dict["state"], state_dict["param_groups"]
        # Checked for all first, so that a failure leaves none of them loaded.
        sizes = [[len(group["params"]) for group in side] for side in (groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"the loaded state dict has parameter groups of sizes {sizes[0]}, but these "
                f"optimizers have {sizes[1]}. List the same optimizers, in the same order"
            )
        shares = self._split(groups)
        for member, share in zip(self.members, shares, strict=True):
            if (owner := self._likeliest_owner(share, member)) is not member:
                raise ValueError(
                    f"the loaded state dict has the settings of {type(owner).__name__} in place "
                    f"of {type(member).__name__}'s. List the same optimizers, in the same order"
                )
        extras = state_dict.get(_EXTRAS) or [{}] * len(self.members)
        for member, share, extra in zip(self.members, shares, extras, strict=True):
            own = {key: state[key] for group in share for key in group["params"] if key in state}
            member.load_state_dict(
                {**extra, "state": own | extra.get("state", {}), "param_groups": share}
            )

    def _likeliest_owner(self, groups: list[dict[str, Any]], expected: Optimizer) -> Optimizer:
        """By the names of the settings, some of which an older checkpoint may lack."""
        saved = {key for group in groups for key in group}
        if saved.issuperset(expected.defaults):
            return expected
        return next((m for m in self.members if saved.issuperset(m.defaults)), expected)

    def _split(self, groups: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
        remaining = iter(groups)
        return [list(itertools.islice(remaining, len(m.param_groups))) for m in self.members]


class _State(MutableMapping[Any, Any]):
    def __init__(self, members: Sequence[Optimizer]) -> None:
        self._members = members

    def __iter__(self) -> Iterator[Any]:
        return (key for member in self._members for key in member.state)

    def __len__(self) -> int:
        return sum(len(member.state) for member in self._members)

    def __contains__(self, key: object) -> bool:
        return any(key in member.state for member in self._members)

    def __getitem__(self, key: Any) -> Any:
        return self._holder_of(key).state[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._holder_of(key).state[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._holder_of(key).state[key]

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (indexing would add the key)

    def _holder_of(self, key: Any) -> Optimizer:
        for member in self._members:
            if key in member.state:
                return member
        for member in self._members:
            if any(param is key for group in member.param_groups for param in group["params"]):
                return member
        raise KeyError(key)


def members_of(optimizer: Optimizer) -> tuple[Optimizer, ...]:
    return optimizer.members if type(optimizer) is OptimizerList else (optimizer,)

"""What a rewind brings back, and the few snapshots of it that are held."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from pymonitor import _native
from pymonitor.formats.messages import say
from pymonitor.guard.rewind import memory
from pymonitor.guard.rewind.inspection import peaks_of
from pymonitor.guard.rewind.snapshot import Snapshot, local_tensors_in
from pymonitor.guard.step import Guard
from pymonitor.model import shards
from pymonitor.model.optimizer_list import members_of

_BASELINE = [word for name, word, _ in _native.SAVED_FIELDS if name.startswith("baseline.")]


class SnapshotStore:
    """It covers the parameters that have been trainable, since frozen ones do not change.

    Attributes:
        own_keys: Those of the parameter groups that the optimizer's `step` changes.
    """

    def __init__(self, guard: Guard, earlier: "SnapshotStore | None") -> None:
        self._guard, self._params = guard, guard.model.parameters.tensors
        covered = set(earlier.weights if earlier else ())
        self.weights: list[Tensor] = [p for p in self._params if p.requires_grad or p in covered]
        self._frozen = list(set(self._params).difference(self.weights))
        self.own_keys: set[str] = earlier.own_keys if earlier else set()
        self._snapshots = [Snapshot() for _ in range(_native.SNAPSHOT_SLOTS)]
        self._peaks: dict[int, list[float]] = {}

    def is_current(self) -> bool:
        is_same = self._params is self._guard.model.parameters.tensors
        return is_same and not any(param.requires_grad for param in self._frozen)

    def reserve(self, after_step: bool) -> None:
        """Raises on every rank if one lacks the memory. The state exists only after a step."""
        tree = self._tree()
        size = sum(map(memory.bytes_of, local_tensors_in(tree).values()))
        weights = sum(memory.bytes_of(shards.local(weight)) for weight in self.weights)
        if after_step and not any(tree["state"]) and _has_only_skipped(self._guard):
            size += 2 * weights  # as Adam will need
        needed, slots = size * len(self._snapshots), len(self._snapshots)
        available = memory.available_bytes() + weights * after_step  # the first is taken already
        fits = needed <= available
        try:
            for snapshot in self._snapshots if fits else ():
                snapshot.reserve(tree)
        except (RuntimeError, MemoryError):  # a limit on the process, or on pinned memory
            fits = False
        if self._guard.ranks.on_any_rank([not fits])[0]:
            shortage = "another rank cannot get them" if fits else "this process cannot get them"
            raise MemoryError(
                f'on_divergence="rewind" needs {"" if after_step else "at least "}'
                f"{needed / 1e9:.3g} GB of host memory for {slots} snapshots of the weights and "
                f"the optimizer's state, and {shortage} ({available / 1e9:.3g} GB are free here). "
                'Use on_divergence="raise" with your own checkpoints, which needs none'
            )
        if after_step and self._guard.is_leader:
            text = f"pymonitor keeps {slots} snapshots in {needed / 1e9:.3g} GB of host memory."
            say(text, logging.INFO)

    @torch.no_grad()
    def take(self, slot: int) -> None:
        self._peaks.pop(slot, None)
        self._snapshots[slot].take(self._tree(), self._params)

    @torch.no_grad()
    def restore(self, slot: int, ends_streak: bool) -> None:
        guard, stats = self._guard, self._guard.model.running_stats
        state = guard.backend.read_state()  # which also waits for the snapshot's copies
        tree = self._tree() | {"rule": state.clone()}
        self._snapshots[slot].restore(tree, self._params)
        for group, saved in zip(guard.optimizer.param_groups, tree["groups"], strict=True):
            for key in self.own_keys:
                group.pop(key, None)
                group.update({key: saved[key]} if key in saved else {})
        if stats.live:
            torch._foreach_copy_([live.data for live in stats.live], stats.saved)
        # What the rule learned from the abandoned steps would make it too lenient.
        state[_BASELINE] = tree["rule"][_BASELINE]
        # A device may have halted since the step that led here, which the host would not have.
        if ends_streak or _native.GuardState(state).halted:
            _native.clear_halt(state)
        guard.backend.write_state(state)

    def peaks_in(self, slot: int) -> list[float]:
        """The largest magnitude in each weight of a snapshot. The device must be idle."""
        if slot not in self._peaks:
            snapshot, places = self._snapshots[slot], range(len(self.weights))
            self._peaks[slot] = peaks_of(snapshot.buffer_at("weights", place) for place in places)
        return self._peaks[slot]

    def _tree(self) -> dict[str, Any]:
        guard, stats = self._guard, self._guard.model.running_stats
        stats.gather()
        groups = guard.optimizer.param_groups
        return {
            "weights": self.weights,
            "statistics": stats.saved,  # as of the latest accepted step
            "state": [optimizer.state for optimizer in _with_nested(guard.optimizer)],
            "groups": [
                {k: v for k, v in g.items() if k in self.own_keys or _is_setting(v)} for g in groups
            ],
            "rule": guard.backend.state,
        }


def _is_setting(value: object) -> bool:
    """Kept in case the optimizer turns out to change it, as it does a count of steps."""
    return isinstance(value, int | float | None)


def _with_nested(optimizer: Optimizer) -> Iterator[Optimizer]:
    """ZeRO and Lookahead keep state in an optimizer inside them."""
    for member in members_of(optimizer):
        yield member
        for value in vars(member).values():
            if isinstance(value, Optimizer) and value.state is not member.state:
                yield value


def _has_only_skipped(guard: Guard) -> bool:
    return _native.GuardState(guard.backend.read_state()).streak.length > 0

"""A wrapper's keyword arguments, which a trainer's integration takes too."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pymonitor.distributed.groups import GroupChoice
from pymonitor.policy import Policy
from pymonitor.records import Finding, StepRecord


class Settings(NamedTuple):
    policy: Policy = Policy()
    log_dir: str | os.PathLike[str] | None = None
    name: str | None = None
    sinks: tuple[Callable[[StepRecord], object], ...] = ()
    process_group: GroupChoice = None
    on_finding: Callable[[Finding], object] | None = None
    mute: tuple[str, ...] = ()

    def merge(self, trainers: "Settings") -> "Settings":
        """Takes from a trainer's settings whatever these leave at its default.

        Raises:
            ValueError: Both set one thing, and differently.
        """
        added = {}
        for key, default in self._field_defaults.items():
            own, given = getattr(self, key), getattr(trainers, key)
            if key == "name" or given == default:  # a name is the trainer's, and not the user's
                continue
            if own == default:
                added[key] = given
            elif _comparable(key, own) != _comparable(key, given):
                raise ValueError(
                    f"the optimizer is already a MonitoredOptimizer with {key}={own!r}, but the "
                    f"trainer or its callback was given {key}={given!r}. Pass it to one of them"
                )
        if "log_dir" in added:
            added["name"] = self.name or trainers.name
        return self._replace(**added)


def _comparable(key: str, value: Any) -> object:
    if key == "log_dir":
        return Path(value).expanduser().resolve()
    return set(value) if key == "mute" else value

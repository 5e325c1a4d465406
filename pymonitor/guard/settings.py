"""A wrapper's keyword arguments, which a trainer's integration takes too."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from pymonitor.distributed import groups
from pymonitor.policy import Policy
from pymonitor.records import CODES, Finding, StepRecord


class Settings(NamedTuple):
    policy: Policy = Policy()
    log_dir: str | os.PathLike[str] | None = None
    name: str | None = None
    sinks: tuple[Callable[[StepRecord], object], ...] = ()
    process_group: groups.GroupChoice = None
    on_finding: Callable[[Finding], object] | None = None
    mute: tuple[str, ...] = ()

    @classmethod
    def from_arguments(
        cls,
        policy: Policy,
        log_dir: str | os.PathLike[str] | None,
        name: str | None,
        sinks: Iterable[Callable[[StepRecord], object]],
        process_group: groups.GroupChoice,
        on_finding: Callable[[Finding], object] | None,
        mute: str | Iterable[str],
    ) -> "Settings":
        if not isinstance(policy, Policy):
            raise TypeError(f"policy must be a pymonitor.Policy, not {type(policy).__name__}")
        _check_folder(log_dir, name)
        if not isinstance(sinks, Iterable) or not all(map(callable, listed := tuple(sinks))):
            raise TypeError("sinks must be a list of callables that each take a StepRecord")
        groups.check_choice(process_group)
        if not (on_finding is None or callable(on_finding)):
            raise TypeError("on_finding must be a callable that takes a Finding, or None")
        return cls(policy, log_dir, name, listed, process_group, on_finding, _codes_in(mute))

    def find_folder(self) -> Path | None:
        """It is absolute, so that a later change of directory does not move the run."""
        if self.log_dir is None:
            return None
        return Path(self.log_dir, self.name or "").expanduser().absolute()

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


def _check_folder(log_dir: object, name: object) -> None:
    if not (log_dir is None or isinstance(log_dir, str | os.PathLike)):
        raise TypeError(f"log_dir must be a path or None, not {type(log_dir).__name__}")
    if isinstance(log_dir, str) and (not log_dir or "://" in log_dir):
        raise ValueError(f"log_dir must be a local folder, not {log_dir!r}")
    if not (name is None or isinstance(name, str)):
        raise TypeError(f"name must be a string or None, not {type(name).__name__}")
    if name is not None and (not name or name[0] == "/" or ".." in PurePath(name).parts):
        raise ValueError(f"name must be a subfolder of log_dir, not {name!r}")


def _codes_in(mute: str | Iterable[str]) -> tuple[str, ...]:
    if not isinstance(mute, Iterable):
        raise TypeError(f'mute must be finding codes or "all", not {mute!r}')
    codes = (mute,) if isinstance(mute, str) else tuple(mute)
    if unknown := [code for code in codes if code not in (*CODES, "all")]:
        raise ValueError(f'mute takes "all" or the codes {", ".join(CODES)}, not {unknown[0]!r}')
    return codes

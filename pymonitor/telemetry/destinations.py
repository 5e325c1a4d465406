"""Where the user asked records to go."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from pymonitor.outputs.run_folder import RunFolder, check_writable
from pymonitor.outputs.steps_file import StepsFile
from pymonitor.records import StepRecord
from pymonitor.telemetry.output import Output

SinkFunction = Callable[[StepRecord], object]


@dataclass(frozen=True)
class Destinations:
    folder: Path | None
    name: str | None
    sinks: tuple[SinkFunction, ...]

    @classmethod
    def from_arguments(
        cls, log_dir: str | os.PathLike[str] | None, name: str | None, sinks: Iterable[SinkFunction]
    ) -> "Destinations":
        if not (log_dir is None or isinstance(log_dir, str | os.PathLike)):
            raise TypeError(f"log_dir must be a path or None, not {type(log_dir).__name__}")
        if isinstance(log_dir, str) and (not log_dir or "://" in log_dir):
            raise ValueError(f"log_dir must be a local folder, not {log_dir!r}")
        if not (name is None or isinstance(name, str)):
            raise TypeError(f"name must be a string or None, not {type(name).__name__}")
        if name is not None and (not name or name[0] == "/" or ".." in PurePath(name).parts):
            raise ValueError(f"name must be a subfolder of log_dir, not {name!r}")
        if not isinstance(sinks, Iterable) or not all(map(callable, listed := tuple(sinks))):
            raise TypeError("sinks must be a list of callables that each take a StepRecord")
        # Absolute, so that a later change of directory does not move the run.
        folder = None if log_dir is None else Path(log_dir, name or "").expanduser().absolute()
        return cls(folder, name, listed)

    def home(self, leading_rank: int) -> Path | None:
        """Of the group of ranks that this one leads."""
        return self.folder / f"rank-{leading_rank}" if self.folder and leading_rank else self.folder


def open_files(folder: RunFolder, muted: Sequence[str]) -> list[Output]:
    # Imported here because protobuf is slow to load, and only runs with a log_dir need it.
    from pymonitor.outputs.tensorboard import EventFile

    assert folder.home is not None
    check_writable(folder.home)
    return [StepsFile(folder, muted), EventFile(folder)]

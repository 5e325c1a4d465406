"""The folder that a run writes to, and append-only files in it."""

import errno
import fcntl
import itertools
import os
import re
import weakref
from pathlib import Path

from pymonitor.formats import findings, incidents
from pymonitor.formats.messages import say
from pymonitor.formats.steps import EARLIER_RUN, FILE_NAME

# As telemetry/tensorboard.py names them. A program's own event files have no nanoseconds.
_OUR_EVENTS = re.compile(r"events\.out\.tfevents\.\d+\.\d{9}\..*")

_open_files: weakref.WeakSet["AppendFile"] = weakref.WeakSet()


class AppendFile:
    """Unbuffered, so that what was written survives a kill and a fork writes nothing twice."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self._file = path.open("a+b", buffering=0)
        _open_files.add(self)

    def try_lock(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Any other error is a file system without locks, which is no reason not to log.
            return error.errno not in (errno.EAGAIN, errno.EACCES)
        return True

    @property
    def is_closed(self) -> bool:
        return self._file.closed

    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def is_deleted(self) -> bool:
        return os.fstat(self._file.fileno()).st_nlink == 0

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)

    def write(self, data: bytes) -> None:
        remaining = memoryview(data)
        while remaining:
            remaining = remaining[self._file.write(remaining) :]

    def close(self) -> None:
        self._file.close()


def claim(folder: Path) -> AppendFile:
    """Locks the steps file of `folder`, or of a numbered subfolder if a live writer has that."""
    for number in itertools.count():
        steps = AppendFile((folder / str(number) if number else folder) / FILE_NAME)
        if steps.try_lock():
            break
        steps.close()
    if number:
        say(
            f"pymonitor: another run is writing to {folder}, so this one writes to "
            f"{steps.path.parent}. If both are wrappers of your own, give each a name=, or close() "
            "the earlier one."
        )
    return steps


def set_aside(folder: Path) -> Path:
    """Moves the run in this folder into a new subfolder, which it returns."""
    names = (EARLIER_RUN.format(number) for number in itertools.count(1))
    earlier = next(folder / name for name in names if not (folder / name).exists())
    earlier.mkdir()
    events = [path.name for path in folder.iterdir() if _OUR_EVENTS.fullmatch(path.name)]
    # The steps go last, so that after a kill the next run sets aside what is left.
    for name in (*events, findings.NAME, incidents.FOLDER, FILE_NAME):
        if (folder / name).exists():
            (folder / name).rename(earlier / name)
    return earlier


def _close_inherited_files() -> None:
    # Otherwise a DataLoader worker would hold the lock after the run has let go of it.
    for file in tuple(_open_files):
        file.close()


os.register_at_fork(after_in_child=_close_inherited_files)

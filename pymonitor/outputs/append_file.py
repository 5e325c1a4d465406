"""A file that is only appended to."""

import os
import weakref
from pathlib import Path

from pymonitor.outputs.locks import try_lock

_open_files: weakref.WeakSet["AppendFile"] = weakref.WeakSet()


class AppendFile:
    """Unbuffered, so that what was written survives a kill and a fork writes nothing twice."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a+b", buffering=0)
        _open_files.add(self)

    @classmethod
    def locked(cls, path: Path) -> "AppendFile | None":
        """`None` if another writer has it."""
        file = cls(path)
        if try_lock(file._file.fileno()):
            return file
        file.close()
        return None

    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def is_deleted(self) -> bool:
        return os.fstat(self._file.fileno()).st_nlink == 0

    def read(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)  # a write goes to the end all the same
        return self._file.read(size)

    def write(self, data: bytes) -> None:
        remaining = memoryview(data)
        while remaining:
            remaining = remaining[self._file.write(remaining) :]

    def clear(self) -> None:
        self._file.truncate(0)

    def close(self) -> None:
        self._file.close()


def _close_inherited_files() -> None:
    # Otherwise a DataLoader worker would hold the lock after the run has let go of it.
    for file in tuple(_open_files):
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_files)

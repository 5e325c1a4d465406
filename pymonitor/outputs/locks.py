"""Locks on files and folders, which hold between threads as well as between processes."""

import contextlib
import errno
import os
import time
from collections.abc import Iterator
from pathlib import Path

# A folder is locked for a few renames or one file. A holder that takes longer has been stopped.
_LONGEST_WAIT_SECONDS = 10.0


def try_lock(descriptor: int) -> bool:
    import fcntl  # only POSIX has it, and only a run that writes needs it

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Any other error is a file system without locks, which is no reason not to log.
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


@contextlib.contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    import fcntl

    folder.mkdir(parents=True, exist_ok=True)
    descriptor, deadline = os.open(folder, os.O_RDONLY), time.monotonic() + _LONGEST_WAIT_SECONDS
    try:
        while not try_lock(descriptor) and time.monotonic() < deadline:
            time.sleep(0.005)
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may have the descriptor too
        os.close(descriptor)

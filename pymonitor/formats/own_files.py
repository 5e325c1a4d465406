"""Tells the files that pymonitor wrote from a user's own, which it must leave as they are.

A name proves nothing, so each kind of file has a signature near its start.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

# Of the name that a file gets if a user's own has the usual one.
PREFIX = "pymonitor-"
# Every signature is within the first few hundred bytes.
_HEAD_BYTES = 1024


def is_ours(path: Path, signature: bytes) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file():  # opening a pipe would block
            with path.open("rb") as file:
                return signature in file.read(_HEAD_BYTES)
    return False


def own_path(usual: Path, signature: bytes) -> Path:
    """Where our file is, or else where it can be made."""
    paths = usual, usual.with_name(PREFIX + usual.name)
    ours = [path for path in paths if is_ours(path, signature)]
    if usable := ours or [path for path in paths if not os.path.lexists(path)]:
        return usable[0]
    raise FileExistsError(f"{usual} was not written by pymonitor")


@contextlib.contextmanager
def replacing(usual: Path, signature: bytes) -> Iterator[BinaryIO]:
    """Writes a whole file or nothing, so that a kill or a full disk leaves the earlier one."""
    path = own_path(usual, signature)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with draft.open("xb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

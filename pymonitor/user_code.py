"""Tells the user's own files from those of libraries, torch and pymonitor."""

import contextlib
import enum
import functools
import site
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

_OURS = Path(__file__).parent
_STANDARD = sysconfig.get_path("stdlib")
_PACKAGES = (*site.getsitepackages(), site.getusersitepackages())


class Owner(enum.IntEnum):
    """In the order in which a line of theirs is of use to the user."""

    USER = enum.auto()
    LIBRARY = enum.auto()
    FRAMEWORK = enum.auto()


@functools.cache
def owner_of(file: str) -> Owner:
    path, torch_file = Path(file), getattr(sys.modules.get("torch"), "__file__", None)
    if path.is_relative_to(_OURS / "cli") and path.stem.startswith("demo"):
        return Owner.USER
    frameworks = (_OURS, Path(torch_file).parent) if torch_file else (_OURS,)
    if any(map(path.is_relative_to, frameworks)) or file.startswith("<frozen"):
        return Owner.FRAMEWORK
    return Owner.LIBRARY if any(map(path.is_relative_to, (_STANDARD, *_PACKAGES))) else Owner.USER


def is_ours(file: str) -> bool:
    return Path(file).is_relative_to(_OURS)


def users_line(stack: Iterable[tuple[str, int]]) -> tuple[str, int]:
    """Of files and lines, the innermost first. A program that is installed counts as a library."""
    real = (place for place in stack if not place[0].startswith(("<string", "<eval_with_key")))
    file, line = min(real, key=lambda place: owner_of(place[0]), default=("", 0))
    return name_of(file), line


def name_of(file: str) -> str:
    """A notebook's cell is named as in a traceback, since its file does not exist."""
    with contextlib.suppress(KeyError, AttributeError, TypeError):  # there is no such cell
        return " ".join(sys.modules["IPython"].get_ipython().compile.format_code_name(file))
    return file

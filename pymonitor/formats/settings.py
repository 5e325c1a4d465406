"""settings.json, which holds what a run was started with. docs/reference.md describes it."""

import contextlib
import json
from pathlib import Path

from pymonitor.formats import own_files
from pymonitor.records import spell_nonfinite

NAME = "settings.json"
FORMAT = "pymonitor.settings"
VERSION = 1
SIGNATURE = f'"{FORMAT}"'.encode()
# It begins the hash that stands for the user's own text.
HASHED = "#"

Settings = dict[str, bool | int | float | str]


def save(folder: Path, settings: Settings) -> None:
    document = {"format": FORMAT, "version": VERSION, "settings": spell_nonfinite(settings)}
    with own_files.replacing(folder / NAME, SIGNATURE) as file:
        file.write(json.dumps(document, indent=1).encode())


def saved_in(folder: Path) -> list[Path]:
    return own_files.saved_as(folder / NAME, SIGNATURE)


def load(folder: Path) -> Settings | None:
    """`None` if they are not known, as in a folder of an earlier release."""
    for path in saved_in(folder)[:1]:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            if (document := json.loads(path.read_bytes()))["version"] <= VERSION:
                saved = document["settings"].items()
                return {
                    name: value for name, value in saved if type(value) in (bool, int, float, str)
                }
    return None

"""Reads the files in catalogs/, each of which lists faults to plant in one part of the project.

    tests = ["tests/guard/test_rule.py"]    # for each mutant below that names none of its own

    ["a kind of fault"."this one"]
    path = "csrc/core/damage.h"
    old = "a > b"                           # the first match is replaced
    new = "a < b"
    tests = ["tests/guard/test_halt.py"]    # files or test ids, of which a quick test must fail

A fault in several places has `edits`, a list of tables with `path`, `old` and `new`. A mutant with
no `tests` is one that only a GPU would show, and catalogs/gpu.toml says how those are run.
"""

from pathlib import Path
from typing import NamedTuple

try:
    import tomllib
except ModuleNotFoundError:  # before Python 3.11 pytest brings its forerunner
    import tomli as tomllib

FOLDER = Path(__file__).with_name("catalogs")


class Mutant(NamedTuple):
    name: str
    edits: list[dict[str, str]]
    tests: tuple[str, ...]
    suite: str

    @property
    def needs_build(self):
        return any(edit["path"].startswith("csrc/") for edit in self.edits)


def names():
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


def load(catalog):
    kinds = tomllib.loads((FOLDER / f"{catalog}.toml").read_text())
    usual_tests = kinds.pop("tests", ())
    return [
        Mutant(
            name=f"{kind}: {name}",
            edits=row.get("edits", [row]),
            tests=tuple(row.get("tests", usual_tests)),
            suite=row.get("suite", "test_step.py"),
        )
        for kind, rows in kinds.items()
        for name, row in rows.items()
    ]

"""Console output, by one rule: a name, then a number."""

import functools
import io
import re
from array import array
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from pymonitor.formats.logs.cells import add_cells
from pymonitor.formats.logs.names import PROGRESS, is_held_out
from pymonitor.formats.logs.table import Table

_CHUNK_CHARACTERS = 2**20
_MAX_LINE = 20_000
_MAX_LAYOUTS = 20_000
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_THOUSANDS = re.compile(r",(?<=\d,)(?<!\.\d,)(?<!\.\d\d,)(?=\d{3}(?![\d.]))")
_NUMBER = re.compile(
    r"(?<![\w.])-?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|(?:nan|inf|infinity)\b)",
    re.ASCII | re.IGNORECASE,
)
_NAME = re.compile(
    r"""((?:(?<![^\s\[(|"'])[A-Za-z]+ )?[A-Za-z_][\w/.-]*?)["'\]]?"""
    r"""(?:\s*[:=]\s*|\s+|-|(?=[\[(]))(?:(?:tensor|array|np\.float\d+)\(|[\[("'#+]\s*)*$"""
)


_ALL_DIGITS_ALIKE = bytes.maketrans(b"123456789", b"0" * 9)


class _Layout(NamedTuple):
    """Of the lines that differ only in their digits."""

    fields: list[tuple[Callable[[int], None], Callable[[float], None], slice]]
    # Names such as "loss2", which the key cannot tell from "loss1".
    numbered_names: list[tuple[slice, str]]


def read(text: io.TextIOBase, table: Table) -> None:
    """The rule runs once for each layout, and not for each line."""
    columns: dict[str, tuple[array[int], array[float]]] = {}
    layouts: dict[bytes, _Layout] = {}

    def find_layout(line: str) -> _Layout:
        layout = _Layout([], [])
        for name, (label, number) in _find_names(line).items():
            if any(map(str.isdigit, name)):
                layout.numbered_names.append((label, line[label]))
            if table.wants(name):
                rows, values = columns.setdefault(name, (array("q"), array("d")))
                layout.fields.append((rows.append, values.append, number))
        return layout

    row = 0
    for chunk in _chunks(text):
        keys = chunk.encode("ascii", "replace").translate(_ALL_DIGITS_ALIKE).split(b"\n")
        for line, key in zip(chunk.split("\n"), keys, strict=True):
            row += 1
            layout = layouts.get(key)
            if layout is None or (
                layout.numbered_names
                and any(line[at] != name for at, name in layout.numbered_names)
            ):
                # Very long lines are dumps of settings or data.
                if len(line) > _MAX_LINE:
                    continue
                layout = layouts[key] = find_layout(line)
            for add_row, add_value, number in layout.fields:
                add_row(row)
                add_value(float(line[number]))
        if len(layouts) > _MAX_LAYOUTS:
            layouts.clear()
    for name, (rows, values) in columns.items():
        table.add(name, np.asarray(rows), np.asarray(values))


def read_by_pattern(text: io.TextIOBase, table: Table, pattern: re.Pattern[str]) -> None:
    cells: dict[str, dict[int, str]] = {name: {} for name in pattern.groupindex}
    for number, line in enumerate(line for chunk in _chunks(text) for line in chunk.split("\n")):
        if match := pattern.search(line):
            for name, value in match.groupdict().items():
                if value is not None:
                    cells[name][number] = value
    if not any(cells.values()):
        raise ValueError("no line matches the pattern")
    for name, column in cells.items():
        if table.wants(name):
            add_cells(table, name, list(column), list(column.values()), "line")


def _chunks(text: io.TextIOBase) -> Iterator[str]:
    while chunk := text.read(_CHUNK_CHARACTERS):
        chunk = (chunk + text.readline(_MAX_LINE)).removesuffix("\n")
        yield _THOUSANDS.sub("", _ESCAPE.sub("", chunk.replace("\b", "")))


def _find_names(line: str) -> dict[str, tuple[slice, slice]]:
    """For each name, where the text before its number is, and where the number is."""
    names: dict[str, tuple[slice, slice]] = {}
    is_evaluation, end = False, 0
    for number in _NUMBER.finditer(line):
        places = slice(max(end, number.start() - 80), number.start()), slice(*number.span())
        name, says_evaluation = _name_in(line[places[0]])
        end = number.end()
        is_evaluation |= says_evaluation
        if name:
            is_evaluation &= "train" not in name.lower()
            names.setdefault(f"eval {name}" if is_evaluation else name, places)
        elif line.startswith("/", end) and not is_evaluation:
            names.setdefault(PROGRESS, places)
    return names


@functools.lru_cache(maxsize=4096)
def _name_in(text: str) -> tuple[str | None, bool]:
    """The name that the text ends with, and whether the rest of the line is an evaluation's.

    It is after "[valid] loss" or "test step", but "val loss" speaks of its own number alone.
    """
    if not (match := _NAME.search(text)):
        return None, is_held_out(text)
    return match[1], is_held_out(text[: match.start()] if "loss" in match[1].lower() else text)

"""Console output, by one rule: a name, then a number."""

import io
import re
from array import array
from collections.abc import Iterator

import numpy as np

from pymonitor.diagnosis.readers.cells import add_cells
from pymonitor.diagnosis.readers.names import PROGRESS, is_held_out
from pymonitor.diagnosis.readers.table import Table

_CHUNK_CHARACTERS = 2**20
_MAX_LINE = 20_000
_MAX_LAYOUTS = 20_000
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x08")
_THOUSANDS = re.compile(r",(?<=\d,)(?<!\.\d,)(?<!\.\d\d,)(?=\d{3}(?![\d.]))")
# It starts with one class of characters, which lets the engine skip ahead.
_NUMBER = re.compile(
    r"([-\dnNiI.](?<![\w.].)(?:"
    r"(?:(?<=\d)\d*\.?|(?<=-)\d+\.?|(?<=-)\.(?=\d)|(?<=\.)(?=\d))\d*(?:[eE][-+]?\d+)?"
    r"|(?i:(?<=n)an|(?<=i)nf(?:inity)?|(?<=-)(?:nan|inf(?:inity)?))\b))",
    re.ASCII,
)
_NAME = re.compile(
    r"""((?:(?<![^\s\[(|"'])[A-Za-z]+ )?[A-Za-z_][\w/.-]*?)["'\]]?"""
    r"""(?:\s*[:=]\s*|\s+|-|(?=[\[(]))(?:(?:tensor|array|np\.float\d+)\(|[\[("'#+]\s*)*$"""
)


def read(text: io.TextIOBase, table: Table) -> None:
    """Lines that differ only in their numbers share a layout, so the rule runs once for all."""
    columns: dict[str, tuple[array[int], array[float]]] = {}
    layouts: dict[tuple[str, ...], list[tuple[array[int], array[float], int]]] = {}
    for number, line in enumerate(_lines(text)):
        pieces = _NUMBER.split(line)
        between = tuple(pieces[::2])
        if (layout := layouts.get(between)) is None:
            if len(layouts) == _MAX_LAYOUTS:
                layouts.clear()
            layout = layouts[between] = [
                (*columns.setdefault(name, (array("q"), array("d"))), place)
                for name, place in _find_names(between).items()
                if table.wants(name)
            ]
        for rows, values, place in layout:
            rows.append(number)
            values.append(float(pieces[place]))
    for name, (rows, values) in columns.items():
        table.add(name, np.asarray(rows), np.asarray(values))


def read_by_pattern(text: io.TextIOBase, table: Table, pattern: re.Pattern[str]) -> None:
    cells: dict[str, dict[int, str]] = {name: {} for name in pattern.groupindex}
    for number, line in enumerate(_lines(text)):
        if match := pattern.search(line):
            for name, value in match.groupdict().items():
                if value is not None:
                    cells[name][number] = value
    if not any(cells.values()):
        raise ValueError("no line matches the pattern")
    for name, column in cells.items():
        if table.wants(name):
            add_cells(table, name, list(column), list(column.values()), "line")


def _lines(text: io.TextIOBase) -> Iterator[str]:
    """Very long lines are dumps of settings or data."""
    while chunk := text.read(_CHUNK_CHARACTERS):
        chunk = _THOUSANDS.sub("", _ESCAPE.sub("", chunk + text.readline(_MAX_LINE)))
        for line in chunk.removesuffix("\n").split("\n"):
            yield line if len(line) < _MAX_LINE else ""


def _find_names(between: tuple[str, ...]) -> dict[str, int]:
    names: dict[str, int] = {}
    is_evaluation = False
    for index, text in enumerate(between[:-1]):
        tail = text[-80:]
        match = _NAME.search(tail)
        # Such as "[valid] loss 2.1": it is about the rest of the line, not about one number.
        is_evaluation |= is_held_out(tail[: match.start()] if match else tail)
        if match:
            name = match[1]
            is_evaluation |= is_held_out(name) and "loss" not in name.lower()
            is_evaluation &= "train" not in name.lower()
            names.setdefault(f"eval {name}" if is_evaluation else name, 2 * index + 1)
        if between[index + 1] == "/" and not (match or is_evaluation):
            names.setdefault(PROGRESS, 2 * index + 1)
    return names

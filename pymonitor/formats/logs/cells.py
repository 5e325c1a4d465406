"""Reads a column's cells as numbers, however a spreadsheet has spelled them."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from pymonitor.formats.logs.table import Table

_Item = TypeVar("_Item")
_MAX_LABELS = 1000
_MISSING = {"", "-", "--", "na", "n/a", "#n/a", "none", "null", "no log"}
_NONFINITE = {"#num!": "nan", "#div/0!": "nan", "∞": "inf", "-∞": "-inf"}
_SPACING = str.maketrans("\N{MINUS SIGN}", "-", " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}")
_WRAPPED = re.compile(r'^(?:tensor\(|="|\[)([^,")\]]*).*$')
_GROUPED = {mark: re.compile(rf"-?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}


def in_chunks(items: Iterable[_Item]) -> Iterator[list[_Item]]:
    """Small ones, which die before Python's collector looks at them."""
    iterator = iter(items)
    return iter(lambda: list(itertools.islice(iterator, 512)), [])


def add_cells(
    table: Table,
    name: str,
    rows: Sequence[int],
    cells: Sequence[Any],
    unit: str,
    has_decimal_commas: bool = False,
) -> None:
    """`unit` is what the user would call a row, which they count from 1."""
    if not table.wants(name) and not _may_be_nonfinite(cells):
        return  # see Note [Watched columns]
    if None in cells or "" in cells:
        filled = {
            row: cell for row, cell in zip(rows, cells, strict=True) if cell not in (None, "")
        }
        rows, cells = list(filled), list(filled.values())
    is_step = table.keys.rank("step", name) is not None
    if not (is_step and has_decimal_commas):
        try:
            table.add(name, rows, np.fromiter(map(float, cells), np.float64, len(cells)))
            return
        except (ValueError, TypeError, OverflowError):
            pass
    texts = {row: str(cell).strip().lower() for row, cell in zip(rows, cells, strict=True)}
    # A trainer that resumes may write its header again.
    skipped = {*_MISSING, name.strip().lower()}
    texts = {row: _bare(text) for row, text in texts.items() if text not in skipped}
    shows_decimal_comma = has_decimal_commas or any(
        "," in text and not _GROUPED[","].match(text) for text in texts.values()
    )
    numbers = {}
    for row, text in texts.items():
        try:
            numbers[row] = _number(text, is_step, shows_decimal_comma)
        except ValueError as error:
            # Such as "Total" under the steps.
            if not is_step and table.keys.rank("epoch", name) is None:
                table.complain(name, f"{unit} {row + 1} has {text[:40]!r} under {name!r}, {error}")
    table.add(name, list(numbers), list(numbers.values()))


def add_labels(table: Table, name: str, rows: Sequence[int], cells: Sequence[Any]) -> None:
    """For a column that names each row's fit. Only its changes are kept."""
    count = 1 if cells.count(cells[0]) == len(cells) else len(cells)
    labels = {row: cell for row, cell in zip(rows, cells[:count], strict=False) if cell is not None}
    codes = table.label_codes
    if len(codes) < _MAX_LABELS:
        texts = {row: text for row, cell in labels.items() if (text := str(cell).strip())}
        table.add(name, list(texts), [codes.setdefault(t, len(codes)) for t in texts.values()])


def add_by_name(
    table: Table, rows: Sequence[int], names: Sequence[Any], cells: Sequence[Any], unit: str
) -> None:
    """For a log with a row for each value, which has the metric's name in another cell."""
    columns: dict[str, dict[int, Any]] = {}
    for row, name, cell in zip(rows, names, cells, strict=False):
        columns.setdefault(str(name).strip(), {})[row] = cell
    for name, column in columns.items():
        if table.wants_nonfinite(name) and table.keys.rank("step", name) is None:
            add_cells(table, name, list(column), list(column.values()), unit)


def _may_be_nonfinite(cells: Sequence[Any]) -> bool:
    with contextlib.suppress(TypeError):
        return "n" in "".join(cells).lower()  # as in "nan" and "inf"
    with contextlib.suppress(TypeError, OverflowError):
        return not math.isfinite(sum(filter(None, cells)))
    return True


def _bare(text: str) -> str:
    return _NONFINITE.get(text) or _WRAPPED.sub(r"\1", text).translate(_SPACING)


def _number(text: str, is_step: bool, has_decimal_comma: bool) -> float:
    if is_step and any(grouped.fullmatch(text) for grouped in _GROUPED.values()):
        text = text.replace(",", "").replace(".", "")
    elif "," in text and "." in text:
        thousands = min(",.", key=text.rindex)
        text = text.replace(thousands, "")
    elif text.count(",") > 1:
        text = text.replace(",", "")
    elif _GROUPED[","].fullmatch(text) and not has_decimal_comma:
        raise ValueError("where the comma may mark decimals or thousands. Save it with a point")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ValueError("which is not a number") from None

"""JSON Lines, and JSON documents such as the trainer_state.json of Hugging Face."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jiter

from pymonitor.formats.logs import alarms
from pymonitor.formats.logs.cells import add_by_name, add_cells, add_labels, in_chunks
from pymonitor.formats.logs.names import METRIC_NAMES, MODES, is_fit_label, is_held_out
from pymonitor.formats.logs.table import Alarm, Table

_MAX_ALARMS = 100
_PYTHONS_NONFINITE = re.compile(r"(?<=[:\s-])(nan|inf)\b")
_AS_JSON = {"nan": "NaN", "inf": "Infinity"}
_DOCUMENT = re.compile(r'\s*(\{\s*["}]|\[\s*[{\[\]])')


def is_lines(lines: list[str]) -> bool:
    filled = list(filter(str.strip, lines))
    objects = [row for line in filled if line[0] == "{" and (row := _parse_line(line)) is not None]
    if len(objects) == 1:  # a whole document can be on one line
        return len(filled) <= 2 and not any(isinstance(v, list) for v in objects[0].values())
    return len(objects) > len(filled) / 2


def is_document(start: str) -> bool:
    return bool(_DOCUMENT.match(start))


def parse_lines(lines: Iterable[str]) -> Iterator[list[dict[str, Any]]]:
    """The objects, in chunks. A line that is not one, such as a torn one, is passed over."""
    return in_chunks(row for row in map(_parse_line, lines) if row is not None)


def read_lines(lines: Iterable[str], table: Table) -> None:
    _add_chunks(in_chunks(_objects_and_alarms(lines, table)), table)


def _objects_and_alarms(lines: Iterable[str], table: Table) -> Iterator[dict[str, Any]]:
    """A line that is not JSON may still be the one that matters."""
    count = 0
    for line in lines:
        row = _parse_line(line)
        if row is None and line.startswith("{"):
            row = _parse_line(_PYTHONS_NONFINITE.sub(lambda m: _AS_JSON[m[0]], line).rstrip(",\n"))
        if row is not None:
            count += 1
            yield row
        elif len(table.alarms) < _MAX_ALARMS and (
            kind := alarms.kind_of(line) or ("unread" * alarms.has_nan(line))
        ):
            table.alarms.append(Alarm(kind, line.strip()[:200], count - 1, None))


def parse_document(data: bytes) -> tuple[Any, bool]:
    """Also returns whether the file was cut short."""
    try:
        return jiter.from_json(data), False
    except ValueError as error:
        if not str(error).startswith("EOF"):
            raise ValueError(f"its JSON is damaged ({error})") from None
        return jiter.from_json(data, partial_mode=True), True


def read_document(document: Any, is_cut: bool, table: Table) -> None:
    rows = _rows_of(document)
    # The cut may be inside the last row.
    _add_chunks(in_chunks(rows[:-1] if is_cut else rows), table)


def _parse_line(line: str) -> dict[str, Any] | None:
    try:
        row = jiter.from_json(line.encode())
    except ValueError:
        return None
    return row if isinstance(row, dict) else None


def _rows_of(document: Any) -> list[Any]:
    """From a list of rows, at the top or under any key, or from a list for each column."""
    if isinstance(document, list):
        return [  # TensorBoard exports a time, a step and a value
            {"step": row[1], "value": row[2]} if isinstance(row, list) and len(row) == 3 else row
            for row in document
        ]
    lists = {name: value for name, value in document.items() if isinstance(value, list) and value}
    if tables := [rows for rows in lists.values() if isinstance(rows[0], dict)]:
        return lists.get("log_history") or max(tables, key=len)
    return [dict(zip(lists, row, strict=True)) for row in itertools.zip_longest(*lists.values())]


def _add_chunks(chunks: Iterable[list[Any]], table: Table) -> None:
    start = 0
    for chunk in chunks:
        rows = [row for row in chunk if isinstance(row, dict)]
        _add(rows, range(start, start + len(rows)), "", table)
        start += len(rows)


def _add(rows: list[dict[str, Any]], numbers: Sequence[int], prefix: str, table: Table) -> None:
    names = set().union(*rows)
    for mode in MODES.intersection(names):
        kept = {
            n: r for n, r in zip(numbers, rows, strict=True) if not is_held_out(str(r.get(mode)))
        }
        numbers, rows = list(kept), list(kept.values())
    key = next(filter(names.__contains__, METRIC_NAMES), None)
    if key and "value" in names and table.keys.loss != "value":
        names.remove("value")
        metrics, values = ([row.get(name) for row in rows] for name in (key, "value"))
        add_by_name(table, numbers, metrics, values, "entry")
    # In a very wide log, the shortest names are the likeliest to be totals.
    for name in sorted(sorted(names, key=lambda name: (len(name), name))[:1000]):
        sample = next((row[name] for row in rows if row.get(name) is not None), None)
        if isinstance(sample, dict) and prefix.count("/") < 2:
            pairs = zip(numbers, rows, strict=True)
            nested = {n: row[name] for n, row in pairs if isinstance(row.get(name), dict)}
            _add(list(nested.values()), list(nested), f"{prefix}{name}/", table)
        elif sample is not None and is_fit_label(prefix + name):
            add_labels(table, prefix + name, numbers, [row.get(name) for row in rows])
        elif sample is not None and table.wants_nonfinite(prefix + name):
            add_cells(table, prefix + name, numbers, [row.get(name) for row in rows], "entry")

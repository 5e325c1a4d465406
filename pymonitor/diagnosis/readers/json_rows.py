"""JSON Lines, and JSON documents such as the trainer_state.json of Hugging Face."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from pymonitor.diagnosis.readers.cells import add_cells
from pymonitor.diagnosis.readers.names import is_held_out
from pymonitor.diagnosis.readers.table import Table

_CHUNK = 10_000
_DOCUMENT = re.compile(r'\s*(\{\s*["}]|\[\s*[{\[\]])')
_ROWS = re.compile(r'\s*\[|.*?"log_history"\s*:\s*\[', re.DOTALL)
_BETWEEN_ROWS = re.compile(r"[\s,]*")


def is_lines(lines: list[str]) -> bool:
    filled = list(filter(str.strip, lines))
    objects = [row for line in filled for row in _parse_line(line) if line.startswith("{")]
    if len(objects) == 1:  # a whole document can be on one line
        return len(filled) <= 2 and not any(isinstance(v, list) for v in objects[0].values())
    return len(objects) > len(filled) / 2


def is_document(start: str) -> bool:
    return bool(_DOCUMENT.match(start))


def parse_lines(lines: Iterable[str]) -> Iterator[list[dict[str, Any]]]:
    """The objects, in chunks. A line that is not one, such as a torn one, is passed over."""
    iterator = iter(lines)
    while chunk := list(itertools.islice(iterator, _CHUNK)):
        try:
            # One call for all is three times as fast.
            rows = json.loads(f"[{','.join(filter(str.strip, chunk))}]")
        except (ValueError, RecursionError):
            rows = [row for line in chunk for row in _parse_line(line)]
        yield [row for row in rows if isinstance(row, dict)]


def read_lines(lines: Iterable[str], table: Table) -> None:
    _add_chunks(parse_lines(lines), table)


def read_document(text: str, table: Table) -> None:
    if start := _ROWS.match(text):
        rows = _array_from(text, start.end())
    else:
        try:
            rows = _rows_of(json.loads(text))
        except RecursionError:
            raise ValueError("its JSON is nested too deeply") from None
    _add_chunks(iter(lambda: list(itertools.islice(rows, _CHUNK)), []), table)


def _parse_line(line: str) -> list[dict[str, Any]]:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return []
    return [row] if isinstance(row, dict) else []


def _array_from(text: str, position: int) -> Iterator[dict[str, Any]]:
    """Row by row, which keeps memory small and reads a file that was cut short."""
    decode = json.JSONDecoder().raw_decode
    while True:
        position = _BETWEEN_ROWS.match(text, position).end()  # type: ignore[union-attr]
        if text.startswith("]", position):
            return
        try:
            row, position = decode(text, position)
        except (ValueError, RecursionError) as error:
            if text.rstrip().endswith(("]", "}")) and text.find("{", position + 1) >= 0:
                raise ValueError(f"its JSON is damaged ({error})") from None
            return
        if isinstance(row, dict):
            yield row
        elif isinstance(row, list) and len(row) == 3:  # TensorBoard's export
            yield {"step": row[1], "value": row[2]}


def _rows_of(document: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """From a list of rows under any key, or from a list for each column."""
    lists = {name: value for name, value in document.items() if isinstance(value, list) and value}
    if tables := [rows for rows in lists.values() if isinstance(rows[0], dict)]:
        return (row for row in max(tables, key=len) if isinstance(row, dict))
    return (dict(zip(lists, row, strict=True)) for row in itertools.zip_longest(*lists.values()))


def _add_chunks(chunks: Iterable[list[dict[str, Any]]], table: Table) -> None:
    start = 0
    for rows in chunks:
        _add(rows, range(start, start + len(rows)), "", table)
        start += len(rows)


def _add(rows: list[dict[str, Any]], numbers: Iterable[int], prefix: str, table: Table) -> None:
    # Some trainers log evaluation under the same names, and say so in another field.
    modes = {"mode", "split", "phase", "stage"}.intersection(names := set().union(*rows))
    pairs = list(zip(numbers, rows, strict=True))
    for mode in modes:
        pairs = [pair for pair in pairs if not is_held_out(str(pair[1].get(mode)))]
    for name in sorted(names)[:1000]:
        sample = next((row[name] for _, row in pairs if row.get(name) is not None), None)
        if isinstance(sample, dict) and prefix.count("/") < 2:
            nested = {n: row[name] for n, row in pairs if isinstance(row.get(name), dict)}
            _add(list(nested.values()), nested, f"{prefix}{name}/", table)
        elif sample is not None and table.wants(prefix + name):
            cells = {n: value for n, row in pairs if (value := row.get(name)) is not None}
            add_cells(table, prefix + name, list(cells), list(cells.values()), "entry")

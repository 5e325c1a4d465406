"""JSON Lines, and JSON documents such as the trainer_state.json of Hugging Face."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import orjson

from pymonitor.diagnosis.readers.cells import add_cells, in_chunks
from pymonitor.diagnosis.readers.names import MODES, is_held_out
from pymonitor.diagnosis.readers.table import Table

_SLAB_CHARACTERS = 50_000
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
    for chunk in in_chunks(lines):
        try:
            # Many times as fast as line by line, but strict: it takes no bare NaN.
            rows = orjson.loads(f"[{','.join(filter(str.strip, chunk))}]")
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
    _add_chunks(in_chunks(rows), table)


def _parse_line(line: str) -> list[dict[str, Any]]:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return []
    return [row] if isinstance(row, dict) else []


def _array_from(text: str, position: int) -> Iterator[Any]:
    """Piece by piece, which keeps memory small and reads a file that was cut short."""
    decode = json.JSONDecoder().raw_decode
    one_by_one_until = 0
    while True:
        position = _BETWEEN_ROWS.match(text, position).end()  # type: ignore[union-attr]
        if text.startswith("]", position):
            return
        if position >= one_by_one_until:
            # Many rows in one call, if this guess at the end of a row is right.
            one_by_one_until = position + _SLAB_CHARACTERS
            end = text.rfind("},", position, one_by_one_until) + 1
            with contextlib.suppress(ValueError, RecursionError):
                if end:
                    rows, position, one_by_one_until = (
                        orjson.loads(f"[{text[position:end]}]"),
                        end,
                        0,
                    )
                    yield from rows
                    continue
        try:
            row, position = decode(text, position)
        except (ValueError, RecursionError) as error:
            if text.rstrip().endswith(("]", "}")) and text.find("{", position + 1) >= 0:
                raise ValueError(f"its JSON is damaged ({error})") from None
            return
        is_exported = isinstance(row, list) and len(row) == 3  # by TensorBoard
        yield {"step": row[1], "value": row[2]} if is_exported else row


def _rows_of(document: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """From a list of rows under any key, or from a list for each column."""
    lists = {name: value for name, value in document.items() if isinstance(value, list) and value}
    if tables := [rows for rows in lists.values() if isinstance(rows[0], dict)]:
        return (row for row in max(tables, key=len) if isinstance(row, dict))
    return (dict(zip(lists, row, strict=True)) for row in itertools.zip_longest(*lists.values()))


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
    for name in sorted(names)[:1000]:
        sample = next((row[name] for row in rows if row.get(name) is not None), None)
        if isinstance(sample, dict) and prefix.count("/") < 2:
            pairs = zip(numbers, rows, strict=True)
            nested = {n: row[name] for n, row in pairs if isinstance(row.get(name), dict)}
            _add(list(nested.values()), list(nested), f"{prefix}{name}/", table)
        elif sample is not None and table.wants(prefix + name):
            add_cells(table, prefix + name, numbers, [row.get(name) for row in rows], "entry")

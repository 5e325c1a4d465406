"""A Jupyter notebook, whose saved output is console output."""

import html
import io
import re
from collections.abc import Iterator
from typing import Any

_TABLE_ROW = re.compile(r"<tr\b.*?</tr>", re.DOTALL)
_TABLE_CELL = re.compile(r"<t[dh]\b[^>]*>([^<]*)")


def may_start(text: str) -> bool:
    return text.lstrip().startswith("{") and '"cell_type"' in text


def is_notebook(document: Any) -> bool:
    return isinstance(document, dict) and any("cell_type" in c for c in _objects(document, "cells"))


def saved_output(document: dict[str, Any]) -> io.StringIO:
    text = "\n".join("".join(_printed_by(cell)) for cell in _objects(document, "cells"))
    if not text.strip():
        raise ValueError("it is a notebook with no saved output. Run it, and save it again")
    return io.StringIO(text, newline=None)


def _printed_by(cell: dict[str, Any]) -> Iterator[str]:
    stream, has_trained = None, False
    for output in _objects(cell, "outputs"):
        if output.get("name") != stream:
            yield "\n"
        stream, text = output.get("name"), _joined(output.get("text"))
        if output.get("output_type") == "display_data" and isinstance(output.get("data"), dict):
            # The trainers of Hugging Face and fastai show their losses as a table.
            for row in _TABLE_ROW.findall(_joined(output["data"].get("text/html"))):
                cells = [html.unescape(c).strip() or "-" for c in _TABLE_CELL.findall(row)]
                text += "\t".join(cells) + "\n"
        has_trained |= "loss" in text.lower()
        # An error in another cell, such as one that plots, is not the run's.
        if output.get("output_type") == "error" and has_trained:
            text = f"\n{output.get('ename')}: {output.get('evalue')}\n"
        yield text


def _objects(parent: dict[str, Any], key: str) -> list[dict[str, Any]]:
    items = parent.get(key)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _joined(text: Any) -> str:
    """A notebook holds text as a string, or as a list of lines."""
    parts = text if isinstance(text, list) else [text]
    return "".join(part for part in parts if isinstance(part, str))

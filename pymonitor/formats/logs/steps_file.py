"""pymonitor's own steps.jsonl."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from pymonitor.formats import steps
from pymonitor.formats.curve import Curve
from pymonitor.formats.logs.json_rows import parse_lines
from pymonitor.formats.logs.names import Keys
from pymonitor.formats.logs.table import Log

_MAX_SNAPSHOTS = 400


def read(lines: Iterable[str], version: int, keys: Keys, folder: Path) -> Log:
    if version > steps.VERSION:
        raise ValueError(
            f"it has format version {version}, from a newer release. Upgrade pymonitor"
        )
    parts = []
    snapshots: dict[int, dict[str, Any]] = {}
    interval = 1
    for chunk in parse_lines(lines):
        rows = [row for row in chunk if type(row.get("step")) is int and 0 <= row["step"] < 2**53]
        try:
            parts.append(
                Curve.of_steps([_with_keys(row, keys) for row in rows] if keys != Keys() else rows)
            )
        except (ValueError, TypeError, AttributeError, OverflowError) as error:
            raise ValueError(
                f"a step from {rows[0]['step']} on has a field of the wrong type ({error})"
            ) from None
        for row in rows:
            if "param_norms" in row and row["step"] % interval == 0:
                snapshots[row["step"]] = row["param_norms"]
        while len(snapshots) > _MAX_SNAPSHOTS:
            interval = max(2 * interval, steps.NORM_INTERVAL)
            snapshots = {step: norms for step, norms in snapshots.items() if step % interval == 0}
    curve = Curve.join(parts)
    for role in ("loss", "grad_norm"):
        if keys.given(role) and not np.any(curve.has(role)):
            raise ValueError(f"no step has a metric named {keys.given(role)!r}")
    return Log(curve, _describe(folder), folder, snapshots)


def _describe(folder: Path) -> str:
    """Which of the runs in its folder this is."""
    earlier = _runs_named(folder, steps.EARLIER_RUN.format("[0-9]*"))
    what = "a pymonitor run"
    if earlier:
        where = (
            f"one is in {earlier[0]}"
            if len(earlier) == 1
            else f"are in {earlier[0]} to {earlier[-1]}"
        )
        what = (
            f"the latest of {len(earlier) + 1} pymonitor runs in its folder (the earlier {where})"
        )
    if beside := [name for name in _runs_named(folder, "[0-9]*") if name.isdecimal()]:
        what += f", but not those that began while it was open (subfolder {', '.join(beside)})"
    return what


def _runs_named(folder: Path, pattern: str) -> list[str]:
    names = (path.parent.name for path in folder.glob(f"{pattern}/{steps.FILE_NAME}"))
    return sorted(names, key=lambda name: (len(name), name))


def _with_keys(row: dict[str, Any], keys: Keys) -> dict[str, Any]:
    """Puts a logged metric in the place of the loss or the norm."""
    named = {**row.get("metrics", {}), **row}
    return {**row, **{role: named.get(keys.given(role) or role) for role in ("loss", "grad_norm")}}

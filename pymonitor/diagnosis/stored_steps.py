"""Makes curves of the steps in a run's folder, with the facts that were stored beside them."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jiter
import numpy as np

from pymonitor.diagnosis.curve import Curve
from pymonitor.formats import findings as findings_file
from pymonitor.formats import steps as steps_format
from pymonitor.formats.facts import FactsReader

# A block's objects then fit in the cache, and in memory that is reused.
BLOCK_BYTES = 128 * 2**10
# What a field of the wrong type can raise.
WRONG_TYPE = (ValueError, TypeError, AttributeError, OverflowError, LookupError)

_Row = dict[str, Any]


def unbroken_rows(rows: Sequence[_Row]) -> list[Sequence[_Row]]:
    """Splits wherever the steps go back, as they do after a resume."""
    breaks = np.flatnonzero(np.diff([row["step"] for row in rows]) <= 0) + 1
    return [rows[start:stop] for start, stop in itertools.pairwise([0, *breaks, len(rows)])]


def is_step_row(row: Any) -> bool:
    return type(row) is dict and steps_format.is_step(row.get("step")) and row["step"] >= 0


def facts_in(folder: Path) -> FactsReader:
    return FactsReader(folder, findings_file.load(folder).observed)


def with_facts(part: Curve, stored: FactsReader) -> Curve:
    times = np.nan_to_num(part["time"]).tolist()
    for step, facts in stored.take(part["step"].astype(int).tolist(), times):
        part.details[step] = part.details.get(step, {}) | facts
    return part


def written_before(folder: Path, step: int, time: float) -> Iterator[Curve]:
    """All that precedes this step, whose line and the later ones may or may not be there yet."""
    stored = facts_in(folder)
    with (folder / steps_format.FILE_NAME).open("rb") as file:
        while lines := file.readlines(BLOCK_BYTES):
            rows = list(filter(is_step_row, map(_parse, lines)))
            earlier = list(
                itertools.takewhile(lambda r: (r["step"], r.get("time")) != (step, time), rows)
            )
            for run in unbroken_rows(earlier) if earlier else ():
                yield with_facts(Curve.of_steps(run), stored)
            if len(earlier) < len(rows):
                return


def _parse(line: bytes) -> Any:
    try:
        return jiter.from_json(line)
    except ValueError:  # it was torn by a kill
        return None

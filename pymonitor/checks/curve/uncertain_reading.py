"""A log may have been misread, or a part of it could not be read.

The readers of logs have the doubts, and not the steps. So the report calls this, and no engine.
"""

from pymonitor.diagnosis.curve import Curve
from pymonitor.diagnosis.finding import counted, found
from pymonitor.diagnosis.registry import Check
from pymonitor.records import Finding, Severity

CHECK = Check(
    code="uncertain_reading",
    reads=("curve",),
    headline="the log may have been misread",
    advice="Check which columns were read",
    role="symptom",
    precedence=200,
)

# A crash tears a line or two. More than this means that some kind of line is not understood.
_TOLERABLE_UNREAD_SHARE = 0.1


def of_doubt(severity: Severity, step: float, message: str, quoted: str | None) -> Finding:
    evidence = {} if quoted is None else {"text": quoted}
    return found(CHECK.code, severity, step, message, **evidence)


def of_damaged_file(damage: str) -> Finding:
    message = f"{damage}, so what only the run's batches or its loop showed may be missing here."
    return found(CHECK.code, "info", 0, message, lost_findings=True)


def of_unread_lines(curve: Curve, count: int, rows: int, first: int, unit: str) -> Finding:
    """`rows` is those of them that may have held a step."""
    lines = counted(count, unit, "entries" if unit == "entry" else None)
    which = "It is" if count == 1 else "Among them is"
    missed = " A fault there would be missed." if rows else ""
    return found(
        CHECK.code,
        "warning" if rows > _TOLERABLE_UNREAD_SHARE * curve.rows_from(0) else "info",
        curve.step_at(0) if len(curve) else 0,
        f"{lines} of the log could not be read. {which} {unit} {first:,}.{missed}",
        unread=count,
        unread_rows=rows,
        first_unread=first,
    )

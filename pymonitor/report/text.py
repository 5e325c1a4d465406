"""A report in words, or as JSON."""

import json
import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict

import numpy as np

from pymonitor.diagnosis.finding import counted
from pymonitor.diagnosis.offline import Report
from pymonitor.formats.curve import Rows
from pymonitor.records import Finding, by_severity

_SHOWN_A_CODE = 8


def describe_log(report: Report) -> str:
    curve = report.curve
    span = f", steps {curve.step_at(0)} to {curve.step_at(-1)}" if len(curve) else ""
    if len(report.fits) > 1:
        span = f" in {len(report.fits)} fits, each judged on its own"
    return f"Read {report.log.source}. {counted(report.points, 'point')}{span}."


def describe_guard(report: Report) -> str:
    curve = report.curve
    skipped, clipped = curve.where("action", "skip"), curve.where("action", "clip")
    hardest = np.flatnonzero(clipped)[curve["clip_coef"][clipped].argsort(kind="stable")]

    def tell(rows: Rows, which: str) -> str:
        steps = ", ".join(str(curve.step_at(row)) for row in np.sort(rows[:5]))
        where = f" ({which * (len(rows) > 5)}at {steps})" if len(rows) else ""
        return f"{counted(len(rows), 'step')}{where}"

    subject = "The guard" if curve.is_guarded else "On these points the default guard would have"
    return (
        f"{subject} skipped {tell(np.flatnonzero(skipped), 'first ')} and clipped "
        f"{tell(hardest, 'hardest ')}."
    )


def as_json(report: Report) -> str:
    findings = list(map(asdict, report.findings))
    return json.dumps({"points": report.points, "findings": findings}, indent=2)


def as_text(report: Report, width: int = 100) -> str:
    opening = [textwrap.fill(part(report), width) for part in (describe_log, describe_guard)]
    parts = ["\n".join(opening), *_describe_findings(report.findings, width)]
    # Names come from the log, and must not steer the terminal.
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in "\n\n".join(parts))


def _describe_findings(findings: list[Finding], width: int) -> Iterator[str]:
    if not findings:
        yield "No findings."
    seen: Counter[str] = Counter()
    for finding in by_severity(findings):
        seen[finding.code] += 1
        if seen[finding.code] <= _SHOWN_A_CODE:
            body = textwrap.fill(
                finding.message, width, initial_indent="  ", subsequent_indent="  "
            )
            yield f"{finding.severity.upper()} {finding.code} at step {finding.step}\n{body}"
    for code, count in seen.items():
        if count > _SHOWN_A_CODE:
            yield f"There are {count - _SHOWN_A_CODE} more of {code}, which --json lists."

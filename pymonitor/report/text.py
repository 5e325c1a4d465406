"""A report in words, or as JSON."""

import json
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from pymonitor.diagnosis import resumes
from pymonitor.diagnosis.curve import Curve
from pymonitor.diagnosis.finding import counted
from pymonitor.diagnosis.names import is_score
from pymonitor.diff import Difference
from pymonitor.logs.table import listed
from pymonitor.policy import how_to_turn_on
from pymonitor.records import Finding, by_severity
from pymonitor.report import comparison, parting, progress, ranking, timing
from pymonitor.report.all_clear import RunVerdict
from pymonitor.report.diagnose import Report
from pymonitor.report.verdict import judge

_SHOWN_A_CODE = 8
_SHOWN_METRICS = 6


def describe(report: Report) -> list[str]:
    """What was read, and what it shows beside the findings."""
    is_judged = any(report.curve.has(n).any() for n in ("loss", "grad_norm"))
    sentences = [describe_log(report), *([describe_guard(report)] if is_judged else [])]
    sentences.append(timing.describe_time(report))
    sentences += filter(None, [timing.describe_earlier_attempts(report)])
    sentences += resumes.describe_all(report.resumes)
    if len(report.fits) == 1:
        sentences += _describe_metrics(report)
    if report.muted:
        codes = ", ".join(sorted({finding.code for finding in report.muted}))
        sentences.append(f"Left out, since the run muted them: {codes}.")
    return sentences


def describe_log(report: Report) -> str:
    curve = report.curve
    span = f", steps {curve.step_at(0)} to {curve.step_at(-1)}" if len(curve) else ""
    if len(report.fits) > 1:
        span = f" in {len(report.fits)} fits, each judged on its own"
    others = f" (other losses: {listed(names)})" if (names := report.log.other_losses) else ""
    cut = " Its end was cut off, and is left out." if report.log.unread.is_end_cut else ""
    has_points = report.points or not len(curve)
    count = counted(report.points, "point") if has_points else counted(len(curve), "row")
    return f"Read {report.log.source}{others}. {count}{span}.{cut}"


def describe_guard(report: Report) -> str:
    curve, counts = report.curve, report.guard

    def tell(count: int, named: list[int], which: str) -> str:
        which = f"{which} at" if count > len(named) else "at"
        where = f" ({which} {', '.join(map(str, sorted(named)))})" if count else ""
        return f"{counted(count, 'step')}{where}"

    skipped = tell(counts.skipped, counts.first_skips, "first")
    spoiled = _first_spoiling_step(curve) if curve.is_watched else None
    if curve.is_under_deepspeed:
        applied = f", and applied a gradient that was not finite at step {spoiled}"
        return f"DeepSpeed skipped {skipped}{'' if spoiled is None else applied}."
    if spoiled is not None:
        # The later steps would have had other weights, so their verdicts say nothing.
        guarding = how_to_turn_on("guard", curve.way_in)
        return f"Nothing was guarded. With {guarding}, step {spoiled} would have been skipped."
    subject = "The guard" if curve.is_guarded else "On these points the default guard would have"
    clipped = tell(counts.clipped, [step for _, step in counts.hardest_clips], "hardest")
    return f"{subject} skipped {skipped} and clipped {clipped}."


def _first_spoiling_step(curve: Curve) -> int | None:
    rows = np.flatnonzero(curve.is_nonfinite("grad_norm") & (curve["scaler_skipped"] == 0))
    return curve.step_at(rows[0]) if rows.size else None


def _describe_metrics(report: Report) -> Iterator[str]:
    fit = report.fits[0]
    if fit.rates:
        rates = max((series.values for series in fit.rates), key=np.max)
        which = "highest learning rate" if len(fit.rates) > 1 else "learning rate"
        peak = f", peaked at {rates.max():.3g}" if rates.max() > max(rates[0], rates[-1]) else ""
        course = f"began at {rates[0]:.3g}{peak} and ended at {rates[-1]:.3g}"
        yield f"The {which} {f'was {rates[0]:.3g}' if (rates == rates[0]).all() else course}."
    held_out = progress.held_out_loss(fit)
    if held_out:
        name, _, values, is_whole = held_out.series
        lowest = f", and its lowest was {held_out.lowest:.4g}, at step {held_out.lowest_step}"
        has_lower = is_whole and f"{held_out.lowest:.4g}" != f"{values[-1]:.4g}"
        yield f"The held-out {name!r} ended at {values[-1]:.4g}{lowest if has_lower else ''}."
    if others := [s for s in fit.metrics if not (held_out and s is held_out.series)]:
        others.sort(key=lambda series: not is_score(series.name))
        last = ", ".join(f"{s.name} {s.values[-1]:.4g}" for s in others[:_SHOWN_METRICS])
        more = len(others) - _SHOWN_METRICS
        yield f"Last values: {last}{f', and {more} more' if more > 0 else ''}."


def as_json(report: Report) -> str:
    return json.dumps(_as_object(report), indent=2)


def several_as_json(paths: Sequence[str], reports: Sequence[Report]) -> str:
    runs = [{"path": path, **_as_object(r)} for path, r in zip(paths, reports, strict=True)]
    return json.dumps({"runs": runs}, indent=2)


def _as_object(report: Report) -> dict[str, Any]:
    verdict, fit, is_one = judge(report), report.fits[0], len(report.fits) == 1
    ends, held_out = progress.ends_of_loss(fit), progress.held_out_loss(fit)
    return {
        "verdict": {"status": verdict.status, "text": verdict.sentence, "next": verdict.advice},
        "state": report.ending.state,
        "final_loss": ends.last if is_one and ends and np.isfinite(ends.last) else None,
        "best_held_out": held_out.lowest if is_one and held_out else None,
        "points": report.points,
        "findings": list(map(asdict, report.findings)),
    }


def as_text(report: Report, width: int = 100) -> str:
    facts = "\n".join(_fill(sentence, width) for sentence in describe(report))
    findings = _describe_findings(report.findings, width)
    return "\n\n".join([_describe_verdict(judge(report), width), facts, *findings])


def several_as_text(runs: Mapping[str, Report], width: int = 100) -> str:
    rows: list[tuple[str, ...]] = [("Run", *comparison.COLUMNS)]
    rows += [(printable(name), *comparison.figures(report)) for name, report in runs.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])])
        for name, *figures in rows
    )
    each = [f"== {printable(name)} ==\n{as_text(report, width)}" for name, report in runs.items()]
    lines = [*ranking.describe_settings(runs), *parting.find(runs).sentences]
    settings = "\n".join(_fill(line, width) for line in lines)
    verdict = _describe_verdict(comparison.judge_all(runs), width)
    return "\n\n".join(filter(None, [verdict, table, settings, *each]))


def describe_difference(difference: Difference, width: int) -> str:
    advice = [f"Next: {difference.advice}"] if difference.advice else []
    return "\n".join(
        _fill(each, width) for each in (difference.sentence, *advice, *difference.notes)
    )


def printable(text: str) -> str:
    """Names come from the log, and must not steer a terminal or turn the text around."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in text)


def _fill(text: str, width: int, indent: str = "") -> str:
    """Paths and options stay whole, so that they can be copied."""
    return textwrap.fill(
        printable(text),
        width,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _describe_verdict(verdict: RunVerdict, width: int) -> str:
    return f"{_fill(verdict.sentence, width)}\n{_fill(f'Next: {verdict.advice}', width)}"


def _describe_findings(findings: list[Finding], width: int) -> Iterator[str]:
    if not findings:
        yield "No findings."
    seen: Counter[str] = Counter()
    for finding in by_severity(findings):
        seen[code := printable(finding.code)] += 1
        if seen[code] <= _SHOWN_A_CODE:
            body = _fill(finding.message, width, "  ")
            yield f"{finding.severity.upper()} {code} at step {finding.step}\n{body}"
    for code, count in seen.items():
        if count > _SHOWN_A_CODE:
            yield f"There are {count - _SHOWN_A_CODE} more of {code}, which --json lists."

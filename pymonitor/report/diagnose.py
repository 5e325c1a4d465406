"""Diagnosis of a run's folder, or of another program's log."""

import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from pymonitor import logs
from pymonitor.checks.curve import uncertain_reading
from pymonitor.diagnosis.curve import Curve, Flags
from pymonitor.diagnosis.ending import Ending
from pymonitor.diagnosis.engine import Engine
from pymonitor.diagnosis.finding import in_order
from pymonitor.diagnosis.guard_counts import GuardCounts
from pymonitor.diagnosis.losses import with_names
from pymonitor.diagnosis.names import Keys
from pymonitor.diagnosis.resumes import ResumeMark
from pymonitor.formats import facts as facts_file
from pymonitor.formats import findings as findings_file
from pymonitor.logs.assembly import concatenate
from pymonitor.logs.columns import Series
from pymonitor.logs.fits import SUMMARY
from pymonitor.logs.kept_steps import KeptSteps
from pymonitor.logs.numbering import lowest_after
from pymonitor.logs.table import Fit, Log
from pymonitor.logs.verdicts import with_verdicts
from pymonitor.records import Finding
from pymonitor.report import other_columns, reading

# Another program's steps can go back on every few rows, as when several ranks share a log.
_MAX_RESTARTS = 100


@dataclass(frozen=True)
class Report:
    log: Log
    curve: Curve  # each step's latest row, with a verdict. A long run's own is thinned.
    findings: list[Finding]
    fits: list[Fit]  # the same rows, for each fit
    muted: list[Finding]  # left out of `findings`, as the run asked
    points: int  # the rows with a loss, those that a restart abandoned included
    guard: GuardCounts
    ending: Ending = field(default_factory=Ending)
    resumes: list[ResumeMark] = field(default_factory=list)


def diagnose(
    path: str | os.PathLike[str],
    *,
    loss_key: str | None = None,
    grad_norm_key: str | None = None,
    step_key: str | None = None,
    pattern: str | None = None,
) -> list[Finding]:
    """Says what went wrong in a run, whether or not it used pymonitor.

    Args:
        path: A run's folder, or a log: TensorBoard events, JSON, JSON Lines, CSV, console output,
            a notebook, or MLflow's metrics.
        loss_key: The name of the loss's column, if the one that is picked is wrong.
        grad_norm_key: The same for the gradient norm.
        step_key: The same for the step.
        pattern: A regular expression for each line, with the groups `loss`, `step`, `grad_norm`
            and `epoch`, of which the last three are optional.

    Raises:
        ValueError: The log cannot be read, for the reason given.
    """
    return make_report(Path(path), choose_keys(loss_key, grad_norm_key, step_key, pattern)).findings


def choose_keys(loss: str | None, norm: str | None, step: str | None, pattern: str | None) -> Keys:
    try:
        compiled = None if pattern is None else re.compile(pattern)
    except re.error as error:
        raise ValueError(f"the pattern is not a regular expression: {error}") from None
    if compiled and (loss or "loss") not in compiled.groupindex:
        raise ValueError(r"the pattern needs a group named loss, such as (?P<loss>\S+)")
    return Keys(loss, norm, step, compiled)


def make_report(path: Path, keys: Keys) -> Report:
    engine = Engine()
    kept = KeptSteps(engine.add)
    log = logs.read(path.expanduser(), keys, kept)
    return _of_own_run(log, log.folder, engine, kept) if log.folder else _of_other_log(log)


def report_from_memory(curve: Curve, counts: GuardCounts, findings: list[Finding]) -> Report:
    """For a run with no folder. Of its metrics, diagnosis remembers only the held-out losses."""
    by_name: dict[str, list[tuple[int, float]]] = {}
    for row in np.flatnonzero(curve.has_detail("evaluations")):
        for name, step, loss in curve.details_at(row)["evaluations"]:
            by_name.setdefault(name, []).append((step, loss))
    metrics = [Series(name, *np.array(points).T) for name, points in by_name.items()]
    rated = curve.take(curve.has("lr"))
    rates = [Series("lr", rated["step"], rated["lr"])] if len(rated) else []
    fits = [Fit(curve, rates=rates, metrics=metrics)]
    points = int(curve.spans()[curve.has("loss")].sum())
    return Report(
        Log(curve, "a run with no log_dir", fits), curve, findings, fits, [], points, counts
    )


def _of_own_run(log: Log, folder: Path, engine: Engine, kept: KeptSteps) -> Report:
    """The engine has replayed the steps. See Note [One engine]."""
    _, observed, damage = findings_file.load(folder)
    ending = Ending.of_folder(folder)
    engine.end_with(log.last_metrics)
    damages = filter(None, (damage, facts_file.damage_in(folder), ending.damage))
    others = [*map(uncertain_reading.of_damaged_file, damages), *_about_unread(log)]
    every, next_step = engine.findings(observed), log.curve.step_at(-1) + 1 if log.curve else 0
    others += reading.about_ending(ending, next_step, log.curve, every)
    # "all" is no code. It spares a run the diagnosis, and whoever asks for a report wants one.
    findings = engine.findings(observed, log.muted) + [f for f in others if f.code not in log.muted]
    if ending.failure:  # the schedule was made for a run that goes on
        findings = [f for f in findings if f.evidence.get("kind") != "ended_in_warm_up"]
    muted = [finding for finding in every + others if finding.code in log.muted]
    figures = kept.points, kept.counts, ending, engine.resumes
    return Report(log, log.curve, in_order(findings), log.fits, muted, *figures)


def _of_other_log(log: Log) -> Report:
    fits, counts = [], GuardCounts()
    findings = [*map(reading.as_finding, log.doubts), *_about_unread(log)]
    for fit in log.fits:
        curve, found = _judge_fit(fit)
        counts.add(curve)
        fits.append(replace(fit, curve=curve))
        findings += [_naming(fit, finding) for finding in found]
    curve, points = concatenate([fit.curve for fit in fits]), int(log.curve.has("loss").sum())
    return Report(log, curve, in_order(findings), fits, [], points, counts)


def _about_unread(log: Log) -> list[Finding]:
    if not (unread := log.unread).count:
        return []
    count, rows, first, unit = unread.count, unread.rows, unread.first, unread.unit
    return [uncertain_reading.of_unread_lines(log.curve, count, rows, first, unit)]


def _judge_fit(fit: Fit) -> tuple[Curve, list[Finding]]:
    """Also returns the rows that no restart abandoned."""
    rows = with_names(fit.curve, fit.loss_name, [series.name for series in fit.metrics])
    if SUMMARY in rows.columns:  # which is no step
        rows = rows.take(np.equal(rows[SUMMARY], 0))
    survives = _survives(rows)
    curve = with_verdicts(rows if survives.all() else rows.take(survives))
    other_columns.add_rate(curve, fit.rates)
    rates = np.full(len(rows), np.nan)
    rates[survives] = curve["lr"]
    engine, details = Engine(), other_columns.evaluations_by_step(fit, curve)
    for attempt in _attempts(replace(rows, columns={"lr": rates} | rows.columns, details=details)):
        engine.add(attempt)
    findings = engine.findings()
    findings += list(other_columns.detect(fit, findings))
    findings += list(reading.from_alarms(fit, findings))
    findings += list(map(reading.as_finding, reading.doubts_about(fit, curve, findings)))
    return curve, findings


def _attempts(rows: Curve) -> Iterator[Curve]:
    restarts = (np.flatnonzero(np.diff(rows["step"]) < 0) + 1)[:_MAX_RESTARTS]
    for start, stop in itertools.pairwise([0, *restarts, len(rows)]):
        attempt = rows.take(slice(start, stop))
        yield attempt if (survives := _survives(attempt)).all() else attempt.take(survives)


def _survives(curve: Curve) -> Flags:
    """A restart abandons every row from its step on."""
    return curve["step"] < lowest_after(curve["step"])


def _naming(fit: Fit, finding: Finding) -> Finding:
    if not fit.name:
        return finding
    evidence = {**finding.evidence, "fit": fit.name}
    return replace(finding, message=f"In {fit.name}: {finding.message}", evidence=evidence)

"""Diagnosis of a finished or foreign log."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pymonitor import _rule, logs
from pymonitor.checks.curve import analyse
from pymonitor.checks.curve.loss_spike import with_known_causes
from pymonitor.diagnosis import other_columns, reading, stopped
from pymonitor.diagnosis.curve import Curve, Flags
from pymonitor.diagnosis.finding import ONLY_LIVE, in_order
from pymonitor.formats import findings as findings_file
from pymonitor.logs.assembly import concatenate
from pymonitor.logs.fits import SUMMARY
from pymonitor.logs.names import Keys
from pymonitor.logs.numbering import lowest_after
from pymonitor.logs.table import Fit, Log
from pymonitor.records import Finding

_MAX_RESTARTS = 10
_ROWS_BEFORE_A_RESTART = 5000

_Attempt = tuple[int, Curve]  # the step that it was restarted from, and its last rows


@dataclass(frozen=True)
class Report:
    log: Log
    curve: Curve  # each step's latest row, with a verdict
    findings: list[Finding]
    fits: list[Fit]  # the same rows, for each fit
    muted: list[Finding]  # left out of `findings`, as the run asked
    points: int  # the rows with a loss, those that a restart abandoned included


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
    log = logs.read(path.expanduser(), keys)
    saved, damage = findings_file.load(log.folder) if log.folder else ([], None)
    fits, findings = [], list(map(reading.as_finding, log.doubts))
    points = int(log.curve.has("loss").sum())
    for fit in log.fits:
        attempts = list(_attempts(fit.curve))
        if log.folder:  # which may be too long to hold twice
            fit.curve.keep(_survives(fit.curve))
        curve = _surviving(fit.curve)
        if not curve.is_guarded:
            _add_verdicts(curve)
            other_columns.add_rate(curve, fit.rates)
        fits.append(replace(fit, curve=curve))
        findings += [_naming(fit, finding) for finding in _analyse_fit(fit, curve, attempts)]
    curve = concatenate([fit.curve for fit in fits])
    findings = with_known_causes(_with_saved(findings, saved))
    if stop := next(filter(stopped.is_stop, saved), None):
        findings = stopped.account_for(findings, stop, curve.step_at(-1) if len(curve) else -1)
    if damage:
        findings.append(reading.describe_lost_findings(damage))
    if log.unread.count:
        findings.append(reading.describe_unread(log.unread, log.curve))
    # "all" is no code. It spares a run the diagnosis, and whoever asks for a report wants one.
    muted = [finding for finding in findings if finding.code in log.muted]
    wanted = in_order([finding for finding in findings if finding.code not in log.muted])
    return Report(log, curve, wanted, fits, muted, points)


def _analyse_fit(fit: Fit, surviving: Curve, attempts: list[_Attempt]) -> list[Finding]:
    findings = analyse(surviving)
    findings += _abandoned(attempts, findings)
    if not surviving.is_guarded:
        findings += list(other_columns.detect(fit, findings))
        findings += list(reading.from_alarms(fit, findings))
        findings += list(map(reading.as_finding, reading.doubts_about(fit, surviving, findings)))
    return findings


def _naming(fit: Fit, finding: Finding) -> Finding:
    if not fit.name:
        return finding
    evidence = {**finding.evidence, "fit": fit.name}
    return replace(finding, message=f"In {fit.name}: {finding.message}", evidence=evidence)


def _with_saved(findings: list[Finding], saved: list[Finding]) -> list[Finding]:
    """Adds what the run itself could tell from its batches."""
    codes = set(ONLY_LIVE)
    if not any(finding.code == "rewind" for finding in saved):
        codes.remove("rewind")  # the steps alone tell of it too
    from_batches = {"input", "edited_input", "inputs_are_clean", "batch_is_gone", "op"}
    from_batches |= {"empty_input", "unfinished"}
    if any(f.code == "nonfinite" and from_batches & f.evidence.keys() for f in saved):
        codes.add("nonfinite")
    # The run's own words for the same event may rest on its batches too.
    worded = {(f.code, f.severity, f.step, repr(f.evidence)): f for f in saved}
    findings = [worded.get((f.code, f.severity, f.step, repr(f.evidence)), f) for f in findings]
    return [f for f in findings if f.code not in codes] + [f for f in saved if f.code in codes]


def _surviving(curve: Curve) -> Curve:
    """A restart abandons every row from its step on, and a summary is no step."""
    if SUMMARY in curve.columns:
        curve = curve.take(np.equal(curve[SUMMARY], 0))
    return curve.take(_survives(curve))


def _survives(curve: Curve) -> Flags:
    return curve["step"] < lowest_after(curve["step"])


def _attempts(curve: Curve) -> Iterator[_Attempt]:
    for row in (np.flatnonzero(np.diff(curve["step"]) < 0) + 1)[-_MAX_RESTARTS:]:
        before = curve.take(slice(max(row - _ROWS_BEFORE_A_RESTART, 0), row))
        yield curve.step_at(row), _surviving(before).copy()


def _abandoned(attempts: list[_Attempt], surviving: list[Finding]) -> list[Finding]:
    """What went wrong before each restart, which is often why there was one."""
    findings: list[Finding] = []
    known = {finding.step for finding in surviving}
    for restart, attempt in attempts:
        for finding in analyse(attempt):
            is_event = finding.code in ("loss_spike", "divergence", "dead_run", "nonfinite")
            is_new = finding.step >= restart and finding.step not in known
            if is_event and is_new and finding.severity != "info":
                message = f"In an attempt that was restarted from step {restart}: {finding.message}"
                evidence = {**finding.evidence, "restarted_from": restart}
                findings.append(
                    replace(finding, severity="warning", message=message, evidence=evidence)
                )
        known.update(finding.step for finding in findings)
    return findings


def _add_verdicts(curve: Curve) -> None:
    """Replays the guard's own rule. A row with no norm is given the last one that was finite."""
    norms = curve["grad_norm"]
    latest = np.maximum.accumulate(np.isfinite(norms) * np.arange(len(curve)))
    filled = np.where(curve.has("grad_norm"), norms, np.nan_to_num(norms[latest], nan=0, posinf=0))
    if not curve.has("grad_norm").any():
        filled[:] = 1
    steps = np.stack([filled, curve["loss"], curve.has("loss")], axis=1, dtype=np.float64)
    verdicts = np.empty_like(steps)
    _rule.replay(steps, verdicts)
    if curve.is_watched:  # only the run itself could tell a loss scaler's overflow
        is_overflow = curve.where("reason", "overflow")
        verdicts[is_overflow, 1] = curve["reason"][is_overflow]
    curve.columns.update(zip(("action", "reason", "clip_coef"), verdicts.T, strict=True))

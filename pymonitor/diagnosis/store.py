"""A run's findings so far: kept as they are revised, logged once, and saved."""

import contextlib
import logging
from collections import Counter
from collections.abc import Hashable

from pymonitor.checks.curve.loss_spike import with_known_causes
from pymonitor.diagnosis.filter import FindingFilter
from pymonitor.diagnosis.finding import FROM_BATCHES, ONLY_LIVE, in_order
from pymonitor.diagnosis.stopped import is_stop
from pymonitor.formats import findings as findings_file
from pymonitor.messages import FINDINGS_LOGGER, say
from pymonitor.outputs.run_folder import RunFolder
from pymonitor.records import Finding

_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}
_EVENTS = ("loss_spike", "divergence")
_MAX_SPIKES = 1000


class FindingStore:
    def __init__(self, speaker: str, listener: FindingFilter) -> None:
        self.speaker, self._listener = speaker, listener
        self.folder: RunFolder | None = None
        self.rank = 0  # in the file's name, for a rank that does not lead
        self.is_leader = True
        self._open_from = 0  # spikes and rises before this step are no longer revised
        self._settled: dict[Hashable, Finding] = {}
        self._current: dict[Hashable, Finding] = {}
        self._saved: list[Finding] = []
        self._logged: set[Hashable] = set()
        self._rises_told: Counter[str] = Counter()
        self._event_counts: Counter[tuple[str, str]] = Counter()
        self._untold_events: dict[tuple[str, str], Finding] = {}  # the latest of each kind

    def take_over(self, step: int) -> None:
        """Carries on the findings of the run that is resumed, which have been logged already."""
        if step and self.folder:
            with contextlib.suppress(OSError), self.folder.find() as path:
                self._saved = findings_file.load(path, self.rank).findings if path else []
        earlier = [finding for finding in self._saved if not is_stop(finding)]
        self._settled = {_key(f): f for f in earlier if f.code not in self._listener.muted}
        self._logged.update((_key(f), f.severity) for f in earlier)
        self._open_from = step

    def revise(self, findings: list[Finding]) -> None:
        wanted = (finding for finding in findings if finding.code not in self._listener.muted)
        self._current = {
            _key(f): f for f in wanted if f.code not in _EVENTS or f.step >= self._open_from
        }

    def settle(self, before: float, reopen_from: int) -> None:
        """Keeps for good what began before a step, since the records behind it are going."""
        for key, finding in self._current.items():
            has_room = len(self._settled) < _MAX_SPIKES or finding.code != "loss_spike"
            is_lasting = _is_from_curve(finding) and not is_stop(finding)
            if finding.step < before and is_lasting and has_room:
                self._settled.setdefault(key, finding)
        self._open_from = reopen_from

    def all(self) -> list[Finding]:
        """The first sighting stands, unless it is only being brought up to date."""
        merged = dict(self._settled)
        for key, finding in self._current.items():
            if merged.setdefault(key, finding).step == finding.step:
                merged[key] = finding
            elif finding.code == "bad_samples":  # others than before the resume
                merged[key, finding.step] = finding
        return in_order(with_known_causes(list(merged.values())))

    def publish(self, spikes_before: float) -> None:
        findings = self.all()
        try:
            if self.folder and findings != self._saved:
                with self.folder.find() as path:
                    if path:
                        findings_file.save(path, findings, self.rank)
                        self._saved = findings
        finally:  # last, since a handler can block
            for finding in findings:
                is_one_spike = finding.code == "loss_spike" and "origin" not in finding.evidence
                if not is_one_spike or finding.step < spikes_before:
                    self._log(finding, findings)

    def log_counts(self) -> None:
        untold, self._untold_events = self._untold_events, {}
        for kind, last in untold.items():
            count = f"{last.code} {self._event_counts[kind]} times in all"
            text = f"{self.speaker} found {count}, the last at step {last.step}."
            say(text, _LEVELS[last.severity], FINDINGS_LOGGER)

    def _log(self, finding: Finding, findings: list[Finding]) -> None:
        if (key := (_key(finding), finding.severity)) in self._logged:
            return
        self._logged.add(key)
        if finding.code == "divergence":
            # Its onset, which is its key, can shift as more steps are seen.
            rises = sum((f.code, f.severity) == (finding.code, finding.severity) for f in findings)
            if rises <= self._rises_told[finding.severity]:
                return
            self._rises_told[finding.severity] += 1
        self._listener.add(finding)
        # Every rank has the same curve, but its own batches.
        if not self.is_leader and (_is_from_curve(finding) or finding.code not in FROM_BATCHES):
            return
        if finding.code in _EVENTS and "origin" not in finding.evidence:
            self._event_counts[kind := (finding.code, finding.severity)] += 1
            if self._event_counts[kind] > 1:
                self._untold_events[kind] = finding
                return
        level = _LEVELS[finding.severity]
        if finding.code == "nonfinite" and finding.evidence.get("origin") != "input":
            level = logging.INFO  # the guard has already warned of the step that it skipped
        elif finding.code == "rewind":
            level = max(level, logging.WARNING)  # the weights have changed, which must be heard
        text = f"{self.speaker} found {finding.code} at step {finding.step}. {finding.message}"
        say(text, level, FINDINGS_LOGGER)


def _is_from_curve(finding: Finding) -> bool:
    return finding.code not in ONLY_LIVE or finding.evidence.get("origin") == "ranks"


def _key(finding: Finding) -> Hashable:
    """Spikes, rises and rewinds are many. Anything else is said once for each of its kinds."""
    evidence = finding.evidence
    if finding.code == "rewind" or (finding.code in _EVENTS and "count" not in evidence):
        return finding.code, finding.step
    if is_stop(finding):
        return finding.code, evidence["last_step"]
    if finding.code in ("throttled", "no_gradient"):
        return finding.code, str(evidence.get("kind")), str(evidence.get("reason"))
    return finding.code, str(evidence.get("origin")), str(evidence.get("position"))

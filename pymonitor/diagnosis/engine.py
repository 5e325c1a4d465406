"""Turns a run's steps and facts into findings, for the live monitor and the report alike.

Note [One engine]: the findings depend only on the rows, in their order. They do not depend on how
the rows were batched, or on when anyone asked, so a replay of the run's folder gives the same ones.

A check of the curve is a function `detect(run, earlier)`. It gets a `RunView` and the evidence that
it returned when the history was last thinned, and returns all its evidence as of now. A check that
counts steps adds those for which `run.is_new` holds. The engine keeps the answer only when the
history is full, which happens at fixed counts of rows. Any other look leaves no trace.
"""

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pymonitor.diagnosis import registry, resumes, stopped
from pymonitor.diagnosis.curve import Curve, evaluations_in
from pymonitor.diagnosis.evidence import Context, Evidence
from pymonitor.diagnosis.finding import found, in_order
from pymonitor.diagnosis.history import History
from pymonitor.diagnosis.view import RunView
from pymonitor.formats.resumes import Resume
from pymonitor.policy import WayIn
from pymonitor.records import Finding

# Each costs a look, and a program may load its optimizer's state on every few steps.
_MAX_ATTEMPTS = 1000
# Of each code, so that the memory stays flat however many attempts there are.
_MAX_ABANDONED = 1000
# The rows around so many are kept in full. A loss that climbs in stairs has ever more.
_OPEN_EXCURSIONS = 4

_ByCode = dict[str, list[Evidence]]


class _Attempt(NamedTuple):
    """What went wrong before a restart, which is often why there was one."""

    restarted_from: int
    evidence: _ByCode


class Engine:
    def __init__(self, muted: Collection[str] = ()) -> None:
        checks = registry.load("curve", muted)
        order = sorted(checks, key=lambda code: checks[code].CHECK.precedence)
        self._checks = {code: checks[code] for code in order if hasattr(checks[code], "detect")}
        self._history = History()
        self._settled: _ByCode = {code: [] for code in self._checks}
        self._attempts: list[_Attempt] = []
        self._attempt_began = -math.inf
        self._latest: _ByCode | None = None
        self._last_metrics: Mapping[str, Any] = {}
        self._way_in: WayIn = "wrapper"
        self._can_guard = True
        self.times_settled = 0
        self.resumes: list[resumes.ResumeMark] = []  # those that were abandoned too

    def add(self, part: Curve) -> None:
        """Its steps only go up. If the first has been seen before, the run was restarted there."""
        if goes_back := bool(len(part)) and part.step_at(0) <= self._history.last_step:
            self._restart_from(part.step_at(0))
        self._note_resumes(part, goes_back)
        if self._way_in == "wrapper" or part.way_in == "block":
            self._way_in = part.way_in
        self._can_guard &= not part.is_under_deepspeed
        while len(part):
            if not self._history.room:
                self._settle()
            room = self._history.room
            self._history.add(part if len(part) <= room else part.only(slice(room)))
            part, self._latest, self._last_metrics = part.take(slice(room, None)), None, {}

    def end_with(self, metrics: Mapping[str, Any]) -> None:
        """Those that were logged after the last step. They count until another step comes."""
        self._last_metrics, self._latest = metrics, None

    def amend(self, step: int, time: float, facts: dict[str, Any]) -> bool:
        """Adds facts that came late, and returns whether they still count.

        They do if the result is the same as if they had come with the step, as they do in a replay.
        """
        recent = self._history.recent()
        is_there = ((recent["step"] == step) & (recent["time"] == time)).any()
        if not is_there or step < max(self._history.settled_before, self._attempt_began):
            return False
        recent.details[step], self._latest = recent.details.get(step, {}) | facts, None
        return True

    def findings(
        self, observed: Sequence[Finding] = (), muted: Collection[str] = ()
    ) -> list[Finding]:
        """`observed` is the findings that the steps cannot give. Those that are muted stay out."""
        observed = [finding for finding in observed if finding.code not in muted]
        worded = functools.partial(_worded, observed, muted, self._way_in, self._can_guard)
        findings = list(worded(self._look()))
        known = {finding.step for finding in findings}
        for restart, evidence in self._attempts:
            told = [f for f in worded(evidence, restart) if f.step not in known]
            known.update(finding.step for finding in told)
            findings += told
        # The run's own finding of the same event says more.
        events = {
            (f.code, step) for f in observed if not stopped.is_stop(f) for step in _steps_of(f)
        }
        findings = [finding for finding in findings if (finding.code, finding.step) not in events]
        return in_order(stopped.account_for([*findings, *observed], self._history.last_step))

    def curve(self) -> Curve:
        """The steps that it remembers, which are thinned in a long run."""
        return self._view_to_the_end().curve if self._history.last_step > -math.inf else Curve()

    def _note_resumes(self, part: Curve, goes_back: bool) -> None:
        """An earlier release recorded nothing of a resume, but its steps may go back."""
        known = {0: Resume()} if goes_back else {}
        known |= {row: r for row, r in resumes.resumes_in(part) if r.step == part.step_at(row)}
        for row, resume in list(known.items())[: _MAX_ATTEMPTS - len(self.resumes)]:
            before = part.take(slice(row)) if row else self._history.recent()
            self.resumes.append(resumes.mark(part, row, resume, before))

    def _look(self) -> _ByCode:
        if self._latest is None:
            has_rows = self._history.last_step > -math.inf
            self._latest = self._detect(self._view_to_the_end()) if has_rows else {}
        return self._latest

    def _view_to_the_end(self) -> RunView:
        run, step = self._history.view(), int(self._history.last_step)
        if last := evaluations_in(self._last_metrics, step + 1):
            known = run.curve.details.get(step, {})
            run.curve.details[step] = known | {"evaluations": known.get("evaluations", []) + last}
        return run

    def _detect(self, run: RunView) -> _ByCode:
        with np.errstate(all="ignore"):
            return {
                code: list(check.detect(run, self._settled[code]))
                for code, check in self._checks.items()
            }

    def _settle(self) -> None:
        run = self._history.view(is_settling=True)
        now = self._detect(run)
        self._settled = _before(run.open_from, now)
        onsets = [each.step for found in now.values() for each in found if each.is_open_ended]
        self._history.thin(run.open_from, onsets + run.open_onsets[-_OPEN_EXCURSIONS:])
        self.times_settled += 1

    def _restart_from(self, step: int) -> None:
        if len(self._attempts) < _MAX_ATTEMPTS:
            abandoned = {
                code: self._abandoned(code, evidence, step)
                for code, evidence in self._look().items()
            }
            self._attempts.append(_Attempt(step, abandoned))
        self._settled = _before(step, self._settled)
        self._history.abandon_from(step)
        self._attempt_began, self._latest = step, None

    def _abandoned(self, code: str, evidence: list[Evidence], restart: int) -> list[Evidence]:
        check = self._checks[code].CHECK
        if not (check.is_event or check.role == "failure"):
            return []
        room = _MAX_ABANDONED - sum(len(attempt.evidence[code]) for attempt in self._attempts)
        return [e for e in evidence if e.step >= restart and e.severity != "info"][:room]


def findings_of(curve: Curve) -> list[Finding]:
    """For a curve that is all at hand, and whose steps only go up."""
    engine = Engine()
    engine.add(curve)
    return engine.findings()


def _before(step: float, evidence: _ByCode) -> _ByCode:
    return {code: [each for each in found if each.step < step] for code, found in evidence.items()}


def _worded(
    observed: list[Finding],
    muted: Collection[str],
    way_in: WayIn,
    can_guard: bool,
    evidence: _ByCode,
    restart: int | None = None,
) -> Iterator[Finding]:
    wanted = [(code, each) for code in evidence if code not in muted for each in evidence[code]]
    context = Context([each for _, each in wanted], observed, way_in, can_guard)
    causes = [each for each in context.evidence if type(each).explain is not Evidence.explain]
    for code, each in wanted:
        said = each.describe(context)
        for cause in causes if each.is_about_the_loss else ():
            said = said and cause.explain(each.step, said)
        if said is None:
            continue
        if restart is None:
            yield found(code, each.severity, each.step, said.message, **said.figures)
        else:
            message = f"In an attempt that was restarted from step {restart}: {said.message}"
            yield found(code, "warning", each.step, message, **said.figures, restarted_from=restart)


def _steps_of(finding: Finding) -> list[int]:
    steps = finding.evidence.get("steps")
    return (
        [finding.step, *(s for s in steps if type(s) is int)]
        if type(steps) is list
        else [finding.step]
    )

"""Diagnosis of a run while it goes on. To the writer it is one more output."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pymonitor.capture.batches import SAMPLED_STEPS, Batch, StepBatches
from pymonitor.checks.batch.helpers import reread
from pymonitor.checks.batch.inspector import Inspector, blames_batch
from pymonitor.checks.curve import analyse
from pymonitor.diagnosis import stopped
from pymonitor.diagnosis.curve import Curve
from pymonitor.diagnosis.filter import FindingFilter
from pymonitor.diagnosis.store import FindingStore
from pymonitor.formats.incidents import Incidents
from pymonitor.formats.steps import step_fields
from pymonitor.messages import say
from pymonitor.outputs.run_folder import RunFolder
from pymonitor.records import Finding, StepRecord, is_notable, unbroken_runs

# So that memory stays flat, only this many steps are looked at again.
WINDOW = 16_384
# Analysis takes the GIL, so it rests this many times as long as it last took.
_REST_FACTOR = 200
_MIN_REST_SECONDS = 2.0
# A spike is logged once this many more steps have shown what it is.
_HINDSIGHT = 60
# Making columns has a fixed cost, so a few records wait for more.
_ROWS_A_PART = 128
_PATIENCE_SECONDS = 10.0  # with on_finding


class LiveDiagnosis:
    name = "the diagnosis"
    batch_size = 4096

    def __init__(self, label: str | None, listener: FindingFilter) -> None:
        # Indices outlast their batches here. Bounded, in case the records never come.
        self.step_batches: deque[StepBatches] = deque(maxlen=8192)
        self._speaker = "pymonitor" if label is None else f"pymonitor ({label})"
        self._lock = threading.Lock()
        self._listener = listener
        self._news: deque[tuple[Finding, bool]] = deque()  # and whether each stands
        self._folder: RunFolder | None = None
        self._job_rank, self._incidents = 0, Incidents(0)
        self._urgent_turns = 20
        self._begin_run()

    def _begin_run(self) -> None:
        self._ledger = FindingStore(self._speaker, self._listener)
        self._waiting: list[StepRecord] = []
        self._inspector = Inspector(self._listener.muted)
        self._reported: list[Finding] = []
        self.stop: Finding | None = None  # if the latest step raised TrainingDiverged
        self._is_closed = False
        self._parts: list[Curve] = []
        self._loose: list[StepRecord] = []  # the rows after the last part
        self._rows = 0
        self._last_step: int | None = None
        self._is_stale = False
        self._due = time.monotonic() + _MIN_REST_SECONDS

    def settle_in(self, folder: RunFolder | None, is_leader: bool, job_rank: int) -> None:
        self._folder, self._job_rank = folder, job_rank
        self._incidents = Incidents(job_rank)
        self._ledger.is_leader = is_leader
        self._ledger.folder = folder if is_leader else None
        self._ledger.speaker = f"{self._speaker} on rank {job_rank}" if job_rank else self._speaker

    def save_for_leader(self) -> None:
        """For a rank that does not lead, whose findings are otherwise only logged."""
        self._ledger.folder, self._ledger.rank = self._folder, self._job_rank

    def forget_run(self) -> None:
        """The steps that follow are another run's."""
        with self._lock:
            is_leader = self._ledger.is_leader
            self._begin_run()
            self.settle_in(self._folder, is_leader, self._job_rank)

    def rule_out_rereading(self) -> None:
        """For a program that has no wrapper to ask, so that no finding advises it."""
        self._inspector.can_reread = False

    def inspect_unfinished(self, record: StepRecord, batches: list[Batch]) -> dict[str, Any]:
        """Looks for a cause in the batches of a step that was never taken."""
        with self._lock, np.errstate(all="ignore"):
            self._is_stale = True
            return self._inspector.look(record, True, False, batches)

    def report(self, finding: Finding) -> None:
        """Takes a finding that was made on the training thread, which must not wait for a lock."""
        self._news.append((finding, True))

    def withdraw(self, finding: Finding) -> None:
        self._news.append((finding, False))

    def write(self, records: Sequence[StepRecord]) -> None:
        with self._lock, np.errstate(all="ignore"):
            may_be_urgent = self._urgent_turns > 0 and bool(self.step_batches)
            before = self._inspector.findings() if may_be_urgent else None
            self._waiting += records
            self._take_waiting(self._count_ready())
            # What only the batches show is saved at once, since a report cannot work it out.
            is_urgent = may_be_urgent and before != self._inspector.findings()
            self._urgent_turns -= is_urgent
            is_urgent |= self._take_news()
            if self._is_stale and (
                is_urgent or self._rows > WINDOW or time.monotonic() > self._due
            ):
                self._revise()
                self._ledger.publish(spikes_before=records[-1].step - _HINDSIGHT)
        self._listener.tell()

    def write_leftovers(self, step: int, metrics: Mapping[str, float]) -> None:
        """Metrics are not diagnosed."""

    def close(self) -> None:
        try:
            with self._lock:
                self._take_waiting(len(self._waiting))
                self._is_closed = True
                self._is_stale |= self.stop is not None
                self._conclude()
                self._ledger.log_counts()
        finally:
            self._listener.tell()

    def findings(self, may_reread: bool) -> list[Finding]:
        if may_reread:
            self._reread()
        with self._lock:
            try:
                self._conclude()
            except OSError:
                pass  # a full disk is reported by the outputs
            except Exception as error:
                say(f"pymonitor could not bring its findings up to date ({error!r}).")
            findings = self._ledger.all()
        self._listener.tell_on_another_thread(_PATIENCE_SECONDS)
        return findings

    def _reread(self) -> None:
        """The user's code runs outside the lock."""
        with self._lock:
            self._take_waiting(len(self._waiting))
            lost = list(self._inspector.to_refetch.values())
        for record, batches in lost:
            fetched: list[Batch] = []
            with _reporting_failure(record.step):
                fetched = list(map(reread.refetch, batches))
            with self._lock, np.errstate(all="ignore"):
                self._is_stale, details = True, self._details_of(record.step)
                details.pop("can_refetch", None)
                if (seen := self._inspector.look_again(record, fetched)) is not None:
                    details.pop("batch_is_gone", None)
                    details.update(seen)
        with self._lock:
            candidates = self._inspector.take_candidates()
            self._is_stale |= bool(candidates)
        for candidate in candidates:
            with _reporting_failure(candidate.fault.step):
                outcome = reread.find_culprits(candidate)
                with self._lock:
                    self._inspector.conclude(candidate, *outcome)

    def _take_news(self) -> bool:
        has_news = bool(self._news) and self._last_step is not None
        while has_news and self._news:
            finding, stands = self._news.popleft()
            self._reported = [f for f in self._reported if f is not finding] + [finding] * stands
        self._is_stale |= has_news
        return has_news

    def _conclude(self) -> None:
        self._take_waiting(len(self._waiting))
        self._take_news()
        if self._last_step is not None:
            self._revise()
            self._ledger.publish(spikes_before=math.inf)

    def _count_ready(self) -> int:
        """A device's record can get here before the training thread has copied its batch."""
        unsettled = [d.number for d in self.step_batches.copy() if not d.is_settled]
        for count, record in enumerate(self._waiting if unsettled else ()):
            number = record._facts.batches_id if record._facts else 0
            if number in unsettled and (is_notable(record) or number <= SAMPLED_STEPS):
                return count
        return len(self._waiting)

    def _take_waiting(self, count: int) -> None:
        records, self._waiting = self._waiting[:count], self._waiting[count:]
        for run in unbroken_runs(records) if records else ():
            if not self._listener.is_off:
                self._add(run)
            for record in run if self.step_batches else ():
                if record._facts and (
                    delivery := self._delivery_numbered(record._facts.batches_id)
                ):
                    with np.errstate(all="ignore"):
                        self._inspect(record, delivery)

    def _add(self, records: Sequence[StepRecord]) -> None:
        if self._last_step is None or records[0].step <= self._last_step:
            self._resume_from(records[0].step)
        self._last_step, self._is_closed = records[-1].step, False
        self._loose += records
        self._rows += len(records)
        self._is_stale = True
        if len(self._loose) >= _ROWS_A_PART:
            self._all_parts()

    def _all_parts(self) -> list[Curve]:
        if self._loose:
            records, self._loose = self._loose, []
            self._parts.append(Curve.of_steps(list(map(step_fields, records))))
        return self._parts

    def _delivery_numbered(self, number: int) -> StepBatches | None:
        """Those before it lost their records."""
        while self.step_batches and self.step_batches[0].number <= number:
            if (delivery := self.step_batches.popleft()).number == number:
                return delivery
        return None

    def _inspect(self, record: StepRecord, delivery: StepBatches) -> None:
        is_bad = blames_batch(record) and (not record.ranks or self._job_rank in record.ranks)
        is_early, batches = delivery.number <= SAMPLED_STEPS, delivery.batches
        if not self._listener.is_off and (
            seen := self._inspector.look(record, is_bad, is_early, batches)
        ):
            self._details_of(record.step).update(seen)
        if is_bad and delivery.trace and not self._listener.is_off:
            self._details_of(record.step)["trace"] = delivery.trace
        if is_bad and delivery.saves_incidents:
            self._save_incident(record, batches)

    def _save_incident(self, record: StepRecord, batches: list[Batch]) -> None:
        copies = [b.copy for b in batches if b.copy and not b.copy.has_lost_arrays]
        if not (copies and self._folder) or self._incidents.is_full:
            return
        try:
            with self._folder.find() as path:
                if path:
                    trees, size = [c.tree for c in copies], sum(c.bytes for c in copies)
                    self._incidents.save(path, record, trees, size)
        except OSError as error:  # which must not cost the other steps their inspection
            self._incidents.is_full = True
            say(
                f"pymonitor could not save step {record.step}'s batch, and saves no more ({error})."
            )

    def _details_of(self, step: int) -> dict[str, Any]:
        parts = self._all_parts()
        holder = next((part for part in parts if step in part.details), parts[-1])
        return holder.details.setdefault(step, {})

    def _resume_from(self, step: int) -> None:
        if self._last_step is None:
            self._ledger.take_over(step)
            return
        self._revise()
        self._ledger.settle(before=math.inf, reopen_from=step)
        curve = Curve.join(self._all_parts())
        self._keep(curve.take(curve["step"] < step))

    def _revise(self) -> None:
        if not self._is_stale:
            return
        began = time.thread_time()
        curve = Curve.join(self._all_parts())
        findings = analyse(curve) + self._inspector.findings() + self._reported
        if self._is_closed and self._last_step is not None:
            findings = stopped.account_for(findings, self.stop, self._last_step)
        self._ledger.revise(findings)
        if len(curve) > WINDOW:
            curve = curve.take(slice(-WINDOW // 4, None))
            # With enough steps before it for a detector to know what is usual.
            first_open = curve.step_at(WINDOW // 16)
            self._ledger.settle(before=first_open, reopen_from=first_open)
        self._keep(curve)
        self._is_stale = False
        rest = max(_MIN_REST_SECONDS, _REST_FACTOR * (time.thread_time() - began))
        self._due = time.monotonic() + rest

    def _keep(self, curve: Curve) -> None:
        first, last = (curve.step_at(0), curve.step_at(-1)) if len(curve) else (0, -1)
        details = {step: d for step, d in curve.details.items() if first <= step <= last}
        self._parts, self._rows = [replace(curve.copy(), details=details)], len(curve)


@contextlib.contextmanager
def _reporting_failure(step: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # such as a data set that works only in a worker
        say(f"pymonitor could not fetch step {step}'s batch again: {error!r}")

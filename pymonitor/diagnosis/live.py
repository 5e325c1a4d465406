"""Diagnosis of a run while it goes on. To the writer it is one more output."""

import contextlib
import dataclasses
import math
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pymonitor.capture.batches import SAMPLED_STEPS, Batch, StepBatches
from pymonitor.diagnosis import registry
from pymonitor.diagnosis.filter import FindingFilter
from pymonitor.diagnosis.store import FindingStore
from pymonitor.formats import facts as facts_file
from pymonitor.formats.incidents import Incidents
from pymonitor.messages import say
from pymonitor.outputs.run_folder import RunFolder
from pymonitor.records import Finding, Findings, StepRecord, is_notable, unbroken_runs

if TYPE_CHECKING:
    from pymonitor.checks.batch.inspector import Inspector
    from pymonitor.diagnosis.curve import Curve
    from pymonitor.diagnosis.feed import RecordFeed
    from pymonitor.diagnosis.guard_counts import GuardCounts

# A look takes the GIL, so it rests this many times as long as it last took.
_REST_FACTOR = 200
_MIN_REST_SECONDS = 2.0
# What only the batches show is saved at once, but a run that never stops showing more must rest.
_URGENT_LOOKS = 20
_PATIENCE_SECONDS = 10.0  # with on_finding


class LiveDiagnosis:
    name = "the diagnosis"
    batch_size = 4096

    def __init__(self, label: str | None, finding_filter: FindingFilter) -> None:
        # Indices outlast their batches here. Bounded, in case the records never come.
        self.step_batches: deque[StepBatches] = deque(maxlen=8192)
        self._speaker = "pymonitor" if label is None else f"pymonitor ({label})"
        self._lock = threading.Lock()
        self._filter = finding_filter
        self._news: deque[tuple[Finding, bool]] = deque()  # and whether each stands
        self._folder: RunFolder | None = None
        self._job_rank, self._incidents = 0, Incidents(0)
        self._urgent_looks = _URGENT_LOOKS
        self._begin_run()

    def _begin_run(self) -> None:
        self._store = FindingStore(self._speaker, self._filter)
        self._waiting: list[StepRecord] = []
        self._reported: list[Finding] = []
        self._observed: list[Finding] = []
        self._findings: list[Finding] = Findings()
        self.stop: Finding | None = None  # if the latest step raised TrainingDiverged
        self._noted: deque[tuple[int, facts_file.Facts]] = deque()
        self.facts_at_end: facts_file.Facts = {}  # for the last step, should the run end now
        self._last_record: StepRecord | None = None
        self._has_begun = self._is_closed = self._is_stale = False
        self._due = time.monotonic() + _MIN_REST_SECONDS
        self._feed: RecordFeed | None = None
        self._inspector: Inspector | None = None
        if not self._filter.is_off:
            # Here and not on the output's thread, since a fork during an import can hang the child.
            from pymonitor.diagnosis import feed

            self._feed = feed.RecordFeed(self._filter.muted)
            inspector = registry.module_of("batch", "inspector")
            self._inspector = inspector.Inspector(self._filter.muted)

    def settle_in(self, folder: RunFolder | None, is_leader: bool, job_rank: int) -> None:
        self._folder, self._job_rank = folder, job_rank
        self._incidents = Incidents(job_rank)
        self._store.is_leader = is_leader
        self._store.folder = folder if is_leader else None
        self._store.speaker = f"{self._speaker} on rank {job_rank}" if job_rank else self._speaker

    def save_for_leader(self) -> None:
        """For a rank that does not lead, whose findings are otherwise only logged."""
        self._store.folder, self._store.rank = self._folder, self._job_rank

    def forget_run(self) -> None:
        """The steps that follow are another run's."""
        with self._lock:
            is_leader = self._store.is_leader
            self._begin_run()
            self.settle_in(self._folder, is_leader, self._job_rank)

    def rule_out_rereading(self) -> None:
        """For a program that has no wrapper to ask, so that no finding advises it."""
        if self._inspector:
            self._inspector.can_reread = False

    def inspect_unfinished(self, record: StepRecord, batches: list[Batch]) -> dict[str, Any]:
        """Looks for a cause in the batches of a step that was never taken."""
        with self._lock, np.errstate(all="ignore"):
            self._is_stale = True
            return self._inspector.look(record, True, False, batches) if self._inspector else {}

    def report(self, finding: Finding) -> None:
        """Takes a finding that was made on the training thread, which must not wait for a lock."""
        self._news.append((finding, True))

    @property
    def latest_findings(self) -> Sequence[Finding]:
        """As of the last look. Asking takes no lock."""
        return self._findings

    def note(self, step: int, facts: facts_file.Facts) -> None:
        """Takes facts for the checks of the curve, from the training thread, as the step begins."""
        self._noted.append((step, facts))

    def withdraw(self, finding: Finding) -> None:
        self._news.append((finding, False))

    def replace_now(self, old: Finding | None, new: Finding | None) -> bool:
        """Saves and logs it while no steps come. False if this is not the one to do that."""
        with self._lock:
            self._take_waiting(len(self._waiting))
            if not (self._has_begun and self._store.is_leader):
                return False
            self._news += [(each, each is new) for each in (old, new) if each]
            self._conclude()
        self._filter.tell_on_another_thread(0)
        return True

    def tell(self, finding: Finding) -> None:
        """Passes on to `on_finding` one that is kept elsewhere."""
        self._filter.add(finding)
        self._filter.tell_on_another_thread(0)

    def write(self, records: Sequence[StepRecord]) -> None:
        with self._lock, np.errstate(all="ignore"):
            may_be_urgent = self._urgent_looks > 0 and bool(self.step_batches)
            before = self._of_batches() if may_be_urgent else None
            self._waiting += records
            self._take_waiting(self._count_ready())
            # A report cannot work out again what the batches or the loop showed.
            is_urgent = may_be_urgent and before != self._of_batches()
            self._urgent_looks -= is_urgent
            is_urgent |= self._take_news()
            is_due = time.monotonic() > self._due or bool(self._feed and self._feed.has_settled)
            if self._is_stale and (is_urgent or is_due):
                self._publish(records[-1].step)
        self._filter.tell()

    def write_leftovers(self, step: int, metrics: Mapping[str, float]) -> None:
        with self._lock:
            self._take_waiting(len(self._waiting))
            if self._feed:
                self._feed.end_with(metrics)
                self._is_stale = True

    def close(self) -> None:
        try:
            with self._lock:
                self._take_waiting(len(self._waiting))
                if self.facts_at_end and self._last_record:
                    self._amend(self._last_record, self.facts_at_end)
                    self._is_stale = True
                self._is_closed = True
                self._is_stale |= self.stop is not None
                self._conclude()
                self._store.log_counts()
        finally:
            self._filter.tell()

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
            findings = Findings(self._findings)
        self._filter.tell_on_another_thread(_PATIENCE_SECONDS)
        return findings

    def history(self) -> tuple["Curve", "GuardCounts"]:
        """What a run with no folder has to show of its steps."""
        assert self._feed is not None
        with self._lock:
            return self._feed.history()

    def _reread(self) -> None:
        """The user's code runs outside the lock."""
        if not (inspector := self._inspector):
            return
        reread = registry.module_of("batch", "helpers.reread")
        with self._lock:
            self._take_waiting(len(self._waiting))
            lost = list(inspector.to_refetch.values())
        for record, batches in lost:
            fetched: list[Batch] = []
            with _reporting_failure(record.step):
                fetched = list(map(reread.refetch, batches))
            with self._lock, np.errstate(all="ignore"):
                seen = inspector.look_again(record, fetched)
                facts = {} if seen is None else {"batch_is_gone": False, **seen}
                self._amend(record, {**facts, "can_refetch": False})
        with self._lock:
            candidates = inspector.take_candidates()
        for candidate in candidates:
            with _reporting_failure(candidate.fault.step):
                outcome = reread.find_culprits(candidate)
                with self._lock:
                    inspector.conclude(candidate, *outcome)
        with self._lock:
            self._is_stale |= bool(lost or candidates)

    def _amend(self, record: StepRecord, facts: facts_file.Facts) -> None:
        if self._feed and self._feed.amend(record, facts):
            self._store.add_facts(facts_file.FactsLine(record.step, record.time, facts, True))

    def _of_batches(self) -> list[Finding]:
        return self._inspector.findings() if self._inspector else []

    def _take_news(self) -> bool:
        has_news = bool(self._news) and self._has_begun
        while has_news and self._news:
            finding, stands = self._news.popleft()
            self._reported = [f for f in self._reported if f is not finding]
            if stands:
                self._reported.append(finding)
        self._is_stale |= has_news
        return has_news

    def _conclude(self) -> None:
        self._take_waiting(len(self._waiting))
        self._take_news()
        if self._has_begun:
            self._publish(math.inf)

    def _publish(self, last_step: float) -> None:
        if not self._feed:
            return
        if self._is_stale:
            began = time.thread_time()
            stop = [self.stop] if self.stop and self._is_closed else []
            observed = self._store.with_earlier([*self._of_batches(), *self._reported, *stop])
            # A hang from before a resume is over, since steps have come again.
            self._observed = [
                as_past(f) if f.code == "hang" and f not in self._reported else f for f in observed
            ]
            self._findings, self._is_stale = self._feed.findings(self._observed), False
            rest = max(_MIN_REST_SECONDS, _REST_FACTOR * (time.thread_time() - began))
            self._due = time.monotonic() + rest
        self._store.publish(self._findings, self._observed, last_step)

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
        if records and self._feed and not self._has_begun:
            self._take_over(self._feed, records[0])
        for run in unbroken_runs(records) if records else ():
            with np.errstate(all="ignore"):
                facts = self._inspect_all(run) if self.step_batches or self._noted else {}
            self._last_record = run[-1]
            if self._feed:
                self._feed.add(run, facts)
                self._is_stale, self._is_closed = True, False

    def _inspect_all(self, records: Sequence[StepRecord]) -> dict[int, facts_file.Facts]:
        facts = {}
        for record in records:
            step = record._facts and self._batches_numbered(record._facts.batches_id)
            seen = self._inspect(record, step) if step else {}
            while self._noted and self._noted[0][0] <= record.step:
                seen |= self._noted.popleft()[1]
            if seen:
                facts[record.step] = seen
                self._store.add_facts(facts_file.FactsLine(record.step, record.time, seen))
        return facts

    def _take_over(self, feed: "RecordFeed", first: StepRecord) -> None:
        """If the run was resumed. Only the first rank reads its steps, since they can be many."""
        self._has_begun = True
        if first.step or self._store.is_leader:
            self._store.take_over()
        if self._folder and self._store.is_leader:
            with contextlib.suppress(OSError):  # which the outputs report
                with self._folder.find() as path:
                    pass  # so that the folder is not locked for as long as the replay takes
                if path:
                    feed.replay(path, first)

    def _batches_numbered(self, number: int) -> StepBatches | None:
        """Drops older batches: their steps were never recorded, so nothing will ask for them."""
        while self.step_batches and self.step_batches[0].number <= number:
            if (step := self.step_batches.popleft()).number == number:
                return step
        return None

    def _inspect(self, record: StepRecord, step: StepBatches) -> facts_file.Facts:
        is_bad = _blames_batch(record) and (not record.ranks or self._job_rank in record.ranks)
        facts: facts_file.Facts = {}
        if self._inspector:
            facts |= self._inspector.look(
                record, is_bad, step.number <= SAMPLED_STEPS, step.batches
            )
            if is_bad and step.trace:
                facts |= facts_file.of_trace(step.trace)
        if is_bad and step.saves_incidents:
            self._save_incident(record, step.batches)
        return facts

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


def as_past(hang: Finding) -> Finding:
    if hang.severity == "info":
        return hang
    message = f"The run went on after a stop, of which this was said: {hang.message}"
    return dataclasses.replace(hang, severity="info", message=message)


def _blames_batch(record: StepRecord) -> bool:
    return is_notable(record) and record.reason not in ("overflow", "halted")


@contextlib.contextmanager
def _reporting_failure(step: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # such as a data set that works only in a worker
        say(f"pymonitor could not fetch step {step}'s batch again: {error!r}")

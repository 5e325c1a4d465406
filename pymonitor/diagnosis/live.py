"""Diagnosis of a run while it goes on. To the writer it is one more output."""

import contextlib
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from pymonitor.diagnosis.batches import flaky_loader
from pymonitor.diagnosis.batches.inspector import Inspector, blames_batch, refetch
from pymonitor.diagnosis.detectors import analyse
from pymonitor.diagnosis.ledger import Ledger
from pymonitor.formats.curve import Curve
from pymonitor.formats.incidents import Incidents
from pymonitor.formats.steps import step_fields
from pymonitor.records import Finding, StepRecord, is_notable, unbroken_runs
from pymonitor.tracking.batches import Delivery

# So that memory stays flat, only this many steps are looked at again.
WINDOW = 16_384
# Analysis takes the GIL, so it rests this many times as long as it last took.
_REST_FACTOR = 200
_MIN_REST_SECONDS = 2.0
# A spike is logged once this many more steps have shown what it is.
_HINDSIGHT = 60

_logger = logging.getLogger("pymonitor")


class LiveDiagnosis:
    name = "the diagnosis"
    batch_size = 4096

    def __init__(self, label: str | None) -> None:
        # Indices outlast their batches here. Bounded, in case the records never come.
        self.deliveries: deque[Delivery] = deque(maxlen=8192)
        self._speaker = "pymonitor" if label is None else f"pymonitor ({label})"
        self._lock = threading.Lock()
        self._ledger = Ledger(self._speaker)
        self._inspector = Inspector()
        self._incidents: Incidents | None = None
        self._job_rank = 0
        self._parts: list[Curve] = []
        self._rows = 0
        self._last_step: int | None = None
        self._is_stale = False
        self._due = time.monotonic() + _MIN_REST_SECONDS
        self._urgent_turns = 20

    def settle_in(self, folder: Path | None, is_leader: bool, job_rank: int) -> None:
        self._job_rank = job_rank
        self._incidents = Incidents(folder, job_rank) if folder else None
        self._ledger.is_leader = is_leader
        self._ledger.folder = folder if is_leader else None
        self._ledger.speaker = f"{self._speaker} on rank {job_rank}" if job_rank else self._speaker

    def write(self, records: Sequence[StepRecord]) -> None:
        with self._lock, np.errstate(all="ignore"):
            may_be_urgent = self._urgent_turns > 0 and bool(self.deliveries)
            before = self._inspector.findings() if may_be_urgent else None
            for run in unbroken_runs(records):
                if self._last_step is None or run[0].step <= self._last_step:
                    self._resume_from(run[0].step)
                self._last_step = run[-1].step
                self._add(run)
            # What only the batches show is saved at once, since a report cannot work it out.
            is_urgent = may_be_urgent and before != self._inspector.findings()
            self._urgent_turns -= is_urgent
            if is_urgent or self._rows > WINDOW or time.monotonic() > self._due:
                self._revise()
                self._ledger.publish(spikes_before=records[-1].step - _HINDSIGHT)

    def write_leftovers(self, step: int, metrics: Mapping[str, float]) -> None:
        """Metrics are not diagnosed."""

    def close(self) -> None:
        with self._lock:
            self._conclude()

    def findings(self, reread: bool) -> list[Finding]:
        if reread:
            self._reread()
        with self._lock:
            with contextlib.suppress(OSError):  # a full disk is reported by the outputs
                self._conclude()
            return self._ledger.all()

    def _reread(self) -> None:
        """The user's code runs outside the lock."""
        with self._lock:
            suspects = list(self._inspector.to_reread.values())
            lost = dict(self._inspector.to_refetch)
        flaky = flaky_loader.reread(suspects)
        with self._lock:
            self._inspector.conclude_rereading(suspects, flaky)
            self._is_stale |= bool(suspects)
        for step, batches in lost.items():
            try:
                fetched = list(map(refetch, batches))
            except Exception as error:  # such as a data set that works only in a worker
                _logger.warning("pymonitor could not fetch step %d's batch again: %r", step, error)
                fetched = []
            with self._lock, np.errstate(all="ignore"):
                self._is_stale = True
                seen = self._inspector.look_again(step, fetched)
                for details in (part.details[step] for part in self._parts if step in part.details):
                    details.pop("can_refetch", None)
                    if seen is not None:
                        details.pop("batch_is_gone", None)
                        details.update(seen)

    def _conclude(self) -> None:
        if self._last_step is not None:
            self._revise()
            self._ledger.publish(spikes_before=math.inf)

    def _add(self, records: Sequence[StepRecord]) -> None:
        part = Curve.of_steps(list(map(step_fields, records)))
        self._parts.append(part)
        self._rows += len(part)
        self._is_stale = True
        for record in records if self.deliveries else ():
            if record._facts and (delivery := self._delivery_numbered(record._facts.delivery)):
                self._inspect(record, delivery, part)

    def _delivery_numbered(self, number: int) -> Delivery | None:
        while self.deliveries and self.deliveries[0].number <= number:
            if (delivery := self.deliveries.popleft()).number == number:
                return delivery
            for batch in delivery.batches:  # its record was lost
                batch.is_seen = True
        return None

    def _inspect(self, record: StepRecord, delivery: Delivery, part: Curve) -> None:
        if not (is_notable(record) or self._inspector.is_sampling):
            self._inspector.pass_over(delivery.batches)
            return
        contents = [held for batch in delivery.batches if (held := batch.contents)]
        is_ours = not record.ranks or self._job_rank in record.ranks
        is_bad = blames_batch(record) and is_ours
        try:
            if details := self._inspector.look(record.step, is_bad, delivery.batches):
                part.details.setdefault(record.step, {}).update(details)
        finally:
            for batch in delivery.batches:
                batch.is_seen = True
        if is_bad and delivery.saves_incidents and contents and self._incidents:
            trees = [held.tree for held in contents]
            self._incidents.save(record, trees, sum(held.bytes for held in contents))

    def _resume_from(self, step: int) -> None:
        if self._last_step is None:
            self._ledger.take_over(step)
            return
        self._revise()
        self._ledger.settle(before=math.inf, reopen_from=step)
        curve = Curve.join(self._parts)
        self._keep(curve.take(curve["step"] < step))

    def _revise(self) -> None:
        if not self._is_stale:
            return
        began = time.thread_time()
        curve = Curve.join(self._parts)
        self._ledger.revise(analyse(curve) + self._inspector.findings())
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
        columns = {name: column.copy() for name, column in curve.columns.items()}
        details = {step: d for step, d in curve.details.items() if first <= step <= last}
        self._parts, self._rows = [Curve(columns, details, is_guarded=True)], len(curve)

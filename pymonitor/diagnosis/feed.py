"""Gives the engine a live run's records, as the very rows that its folder will hold."""

import copy
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from pymonitor.diagnosis import stored_steps
from pymonitor.diagnosis.curve import Curve
from pymonitor.diagnosis.engine import Engine
from pymonitor.diagnosis.guard_counts import GuardCounts
from pymonitor.formats.facts import Facts
from pymonitor.formats.steps import step_fields
from pymonitor.messages import say
from pymonitor.records import Finding, StepRecord

# Making columns has a fixed cost, so a few records wait for more.
_ROWS_A_PART = 128


class RecordFeed:
    def __init__(self, muted: Collection[str]) -> None:
        self._engine = Engine(muted)
        self._records: list[StepRecord] = []
        self._facts: dict[int, Facts] = {}
        self._times_settled, self._counts = 0, GuardCounts()

    @property
    def has_settled(self) -> bool:
        """Whether the engine has moved on from some rows since the findings were last asked for."""
        return self._engine.times_settled > self._times_settled

    def replay(self, folder: Path, first: StepRecord) -> None:
        """Catches up with what the run had recorded before this step."""
        try:
            for part in stored_steps.written_before(folder, first.step, first.time):
                self._engine.add(part)
        except stored_steps.WRONG_TYPE as error:
            say(f"pymonitor could not read all the earlier steps in {folder} ({error!r}).")

    def add(self, records: Sequence[StepRecord], facts: dict[int, Facts]) -> None:
        """Their steps only go up. `facts` is by step."""
        if self._records and records[0].step <= self._records[-1].step:
            self._flush()
        self._records += records
        self._facts |= facts
        if len(self._records) >= _ROWS_A_PART:
            self._flush()

    def end_with(self, metrics: Mapping[str, float]) -> None:
        self._flush()
        self._engine.end_with(metrics)

    def amend(self, record: StepRecord, facts: Facts) -> bool:
        self._flush()
        return self._engine.amend(record.step, record.time, facts)

    def findings(self, observed: Sequence[Finding]) -> list[Finding]:
        self._flush()
        self._times_settled = self._engine.times_settled
        return self._engine.findings(observed)

    def history(self) -> tuple[Curve, GuardCounts]:
        self._flush()
        return self._engine.curve(), copy.deepcopy(self._counts)

    def _flush(self) -> None:
        records, facts, self._records, self._facts = self._records, self._facts, [], {}
        if records:
            part = Curve.of_steps(list(map(step_fields, records)))
            for step, known in facts.items():
                part.details[step] = part.details.get(step, {}) | known
            self._engine.add(part)
            self._counts.add(part)

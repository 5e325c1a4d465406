"""Appends every step to steps.jsonl."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pymonitor.formats import steps as steps_format
from pymonitor.formats.messages import say
from pymonitor.records import StepRecord, unbroken_runs
from pymonitor.telemetry.output import Complaints, Output
from pymonitor.telemetry.run_folder import AppendFile, claim, set_aside


class StepsFile(Output):
    def __init__(self, folder: Path, complaints: Complaints, earlier: "StepsFile | None") -> None:
        """Claims the folder now, so that one that cannot be written to fails before training.

        `earlier` is the same run's file, from before it was closed.
        """
        self._complaints = complaints
        self._file = claim(folder)
        self.folder = self._file.path.parent
        self.name = str(self._file.path)
        self.muted: Sequence[str] = ()  # codes of findings, which a report then leaves out too
        self._may_be_torn = True
        try:
            self._check_header()
            self._has_history = self._file.size() > len(steps_format.header_line())
            self._append("")
        except BaseException:
            self._file.close()
            raise
        self._last_step: int | None = earlier._last_step if earlier else None

    def begin_fresh_run(self) -> None:
        """Call it before the first step, which nothing else writes ahead of."""
        if self._has_history and not self._file.is_closed:
            earlier = set_aside(self.folder)
            say(f"pymonitor: this run starts from step 0, so the one before it moved to {earlier}.")
            self._has_history = False
            self._reopen()
            self._append("")

    def write(self, records: Sequence[StepRecord]) -> None:
        lines = []
        last_step = self._last_step
        for run in unbroken_runs(records):
            if self._has_history if last_step is None else run[0].step <= last_step:
                lines.append(steps_format.resume_line(run[0].step))
            if self.muted and (last_step is None or run[0].step <= last_step):
                lines.append(steps_format.mute_line(self.muted))
            lines.append(steps_format.step_lines(run))
            last_step = run[-1].step
        self._append("".join(lines))
        self._last_step = last_step

    def write_leftovers(self, step: int, metrics: Mapping[str, float]) -> None:
        self._append(steps_format.leftovers_line(step, metrics))

    def close(self) -> None:
        self._file.close()

    def _check_header(self) -> None:
        start = self._file.read(0, 4096)
        if steps_format.header_line().encode().startswith(start):
            return
        version = steps_format.version_in(start.partition(b"\n")[0])
        if version is None:
            raise FileExistsError(f"{self.name} was not written by pymonitor")
        if version > steps_format.VERSION:
            raise FileExistsError(f"{self.name} has format version {version}, from a newer release")

    def _append(self, text: str) -> None:
        if self._file.is_deleted():
            self._complaints.warn_once(
                "deleted", f"pymonitor: {self.name} was deleted. The run goes on in a new file."
            )
            self._reopen()
        if self._may_be_torn:
            text = self._repair() + text
        self._may_be_torn = True
        self._file.write(text.encode())
        self._may_be_torn = False

    def _reopen(self) -> None:
        old, self._file = self._file, AppendFile(self._file.path)
        old.close()
        self._file.try_lock()
        self._may_be_torn = True

    def _repair(self) -> str:
        """What must be written before a new line can start, after a kill or a full disk."""
        size, header = self._file.size(), steps_format.header_line()
        if header.encode().startswith(self._file.read(0, len(header) + 1)):
            return header[size:]
        return "" if self._file.read(size - 1, 1) == b"\n" else "\n"

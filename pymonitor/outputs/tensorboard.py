"""Writes TensorBoard events.

TensorBoard's own writers checksum in pure Python, which would hold the GIL against the training
thread for milliseconds a step, and they lose every later event after one failed write.
"""

import os
import socket
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from pymonitor.formats import event_framing
from pymonitor.outputs.append_file import AppendFile
from pymonitor.outputs.run_folder import RunFolder
from pymonitor.records import StepRecord, metric_scalars
from pymonitor.telemetry.output import Output

_MAX_TEMPLATES = 32


class EventFile(Output):
    def __init__(self, folder: RunFolder) -> None:
        self.name = f"the TensorBoard events in {folder.home}"
        self._folder = folder
        self._file: AppendFile | None = None
        self._identity: str | None = None  # of the run that the file is of
        self._last_step: int | None = None
        # Refilling an event costs a fraction of building one.
        self._templates: dict[tuple[str, ...], tuple[Any, list[Any]]] = {}

    def write(self, records: Sequence[StepRecord]) -> None:
        self._follow_run()
        frames = []
        last_step = self._last_step
        for record in records:
            if last_step is None or record.step <= last_step:
                # Makes TensorBoard hide what an abandoned attempt wrote from this step on. It
                # ignores the first of these, so a fresh run writes one too.
                start = SessionLog(status=SessionLog.START)
                frames.append(
                    _frame(Event(wall_time=record.time, step=record.step, session_log=start))
                )
            frames.append(self._scalars(record.step, record.time, record.scalars()))
            last_step = record.step
        self._append(b"".join(frames))
        self._last_step = last_step

    def write_leftovers(self, step: int, metrics: Mapping[str, float]) -> None:
        self._follow_run()
        self._append(self._scalars(step, time.time(), metric_scalars(metrics)))

    def close(self) -> None:
        if self._file:
            file, self._file = self._file, None
            file.close()

    def _follow_run(self) -> None:
        """An open file moves with its run, so only a change of run needs another."""
        self._folder.claim()
        if self._identity != self._folder.identity:
            self.close()
            self._identity, self._last_step = self._folder.identity, None

    def _scalars(self, step: int, wall_time: float, scalars: Mapping[str, float]) -> bytes:
        tags = tuple(scalars)
        if tags not in self._templates:
            if len(self._templates) == _MAX_TEMPLATES:
                self._templates.clear()
            new = Event()
            encoded = (tag.encode(errors="backslashreplace") for tag in tags)
            self._templates[tags] = new, [new.summary.value.add(tag=tag) for tag in encoded]
        event, slots = self._templates[tags]
        event.step, event.wall_time = step, wall_time
        for slot, value in zip(slots, scalars.values(), strict=True):
            slot.simple_value = value
        return _frame(event)

    def _append(self, frames: bytes) -> None:
        if self._file and self._file.is_deleted():
            self.close()
        if self._file is None:
            # Readers take files in the order of their names.
            seconds, nanoseconds = divmod(time.time_ns(), 10**9)
            name = f"events.out.tfevents.{seconds}.{nanoseconds:09}.{socket.gethostname()}"
            self._file = AppendFile(self._folder.claim() / f"{name}.{os.getpid()}")
        size = self._file.size()
        if size == 0:
            first = Event(wall_time=time.time(), file_version="brain.Event:2")
            first.source_metadata.writer = "pymonitor"  # the file's signature
            frames = _frame(first) + frames
        try:
            self._file.write(frames)
        except OSError:
            # Nothing after a torn event can be read.
            if self._file.size() != size:
                self.close()
            raise


def _frame(event: Any) -> bytes:
    return event_framing.frame(event.SerializeToString())

"""Records one attempt at a run: that it has begun, that it is alive, and how it ended."""

import contextlib
import itertools
import os
import re
import threading
import time
import traceback
from collections.abc import Callable
from queue import Empty, SimpleQueue
from types import FrameType
from typing import Any

import psutil

from pymonitor.errors import suppress_ours
from pymonitor.formats import endings, liveness
from pymonitor.guard import shutdown
from pymonitor.outputs import host_memory
from pymonitor.outputs.run_folder import RunFolder
from pymonitor.telemetry import threads
from pymonitor.telemetry.vitals import resident_bytes
from pymonitor.user_code import is_ours, users_line

_MAX_TEXT = 500
# A loader's worker, like a spawned rank, hands on its traceback as text.
_QUOTED_TRACEBACK = "Original Traceback (most recent call last):"
_QUOTED_FRAME = re.compile(r'^ +File "(.+)", line (\d+)', re.MULTILINE)

FactsOfCrash = Callable[[BaseException], dict[str, Any]]

# The open ones, and those that were closed after the latest one began, as by a `finally`.
_latest: list["Attempt"] = []


class Attempt:
    """It holds nothing of the program's, since it may outlast the optimizer.

    Attributes:
        steps: How many it has begun.
    """

    def __init__(self, folder: RunFolder, rank: int, facts: FactsOfCrash) -> None:
        # Its own, since the run's may go on to another identity.
        self._folder = RunFolder(folder.identity)
        self._folder.home, self._folder.path = folder.home, folder.path
        self._rank, self.steps, self._facts = rank, 0, facts
        self._pid, self._made_at, self._began = os.getpid(), time.time(), 0.0
        self._is_closed = self._has_failed = False
        # For its thread: a device's bytes to note beside the host's, or `None` to end.
        self._requests: SimpleQueue[int | None] = SimpleQueue()
        self._memory: list[tuple[int, int, int]] = []
        self._steps_when_followed = -1  # when the latest attempt began, unless that is this one
        mark_earlier_as_idle()
        _latest[:] = [*(each for each in _latest if each._is_open), self]
        with suppress_ours(RuntimeError):  # no memory for a thread, which is why it is ending
            threads.start("heartbeat", self._run)

    def begin(self, ranks: int = 0) -> None:
        """On the rank that writes the steps. The others write only of a failure."""
        self._began, limit = time.time(), 0
        with suppress_ours(OSError), suppress_ours(psutil.Error):
            limit = resident_bytes() + host_memory.available_bytes()
        machine = liveness.this_machine()
        self._write(endings.Start(self._began, machine, self._pid, ranks, limit))

    def note_memory(self, device_bytes: int | None) -> None:
        self._requests.put(device_bytes or 0)

    def finish(self) -> None:
        """Any thread may call it. A failure that is recorded, before or after, says more."""
        was_open, self._is_closed = self._is_open, True
        self._requests.put(None)
        if was_open and self._began:
            self._end("finished")

    def fail(self, error: BaseException) -> None:
        """`error` has ended the program, or the block that the optimizer was opened for."""
        if self._has_failed or not (failure := failure_in(error)) or self._pid != os.getpid():
            return
        self._has_failed = True
        if isinstance(failure, shutdown.Terminated):
            frame = threads.current_frames().get(threading.main_thread().ident or 0)
            stack = traceback.walk_stack(frame) if frame else ()
            file, line = users_line((f.f_code.co_filename, number) for f, number in stack)
            self._end("terminated", file=file, line=line)
        elif isinstance(failure, KeyboardInterrupt):
            self._end("interrupted", **_describe(failure))
        else:
            facts = {}
            with suppress_ours(Exception):  # such as no memory to look at the batch
                facts = self._facts(failure)
            self._facts = lambda _: {}  # it may hold the traceback, and the program may go on
            names = "memory_steps", "host_bytes", "device_bytes"
            memory = dict(zip(names, map(list, zip(*self._memory, strict=True)), strict=False))
            self._end("exception", **_describe(failure), **facts, **memory)

    @property
    def _is_open(self) -> bool:
        return self._pid == os.getpid() and not self._is_closed

    def _end(self, how: endings.How, **facts: Any) -> None:
        self._write(endings.End(time.time(), how, self._began, self._rank, self.steps, **facts))

    def _write(self, event: endings.Start | endings.End) -> None:
        # With no lock, for which thousands of ranks could be waiting at once.
        with suppress_ours(OSError):  # a full disk is reported by the outputs
            path = self._folder.locate()
            if path and (self._began or endings.saved_in(path)):
                endings.append(path, event)

    def _run(self) -> None:
        """The training thread reads no file."""
        while not self._is_closed:
            with contextlib.suppress(OSError, psutil.Error):
                try:
                    device_bytes = self._requests.get(timeout=endings.HEARTBEAT_SECONDS)
                except Empty:
                    folder = self._folder.locate() if self._began else None
                    for path in endings.saved_in(folder) if folder else ():
                        os.utime(path)
                    continue
                if device_bytes is not None:
                    self._memory.append((self.steps, host_memory.limited_bytes(), device_bytes))


def mark_earlier_as_idle() -> None:
    """A failure from here on is not that of an earlier attempt, unless that steps again."""
    for earlier in _latest:
        earlier._steps_when_followed = earlier.steps


def fail_latest(error: BaseException, since: float = 0) -> None:
    """`error` is ending the program, which began at `since`."""
    for attempt in list(_latest):
        is_its_own = attempt._made_at >= since and not isinstance(error, shutdown.Terminated)
        # An earlier trial of a search may never have been closed.
        if (attempt._is_open or is_its_own) and attempt.steps != attempt._steps_when_followed:
            attempt.fail(error)


def has_any_begun(since: float) -> bool:
    return any(attempt._pid == os.getpid() and attempt._made_at >= since for attempt in _latest)


def failure_in(error: BaseException) -> BaseException | None:
    """A handler may show an exception and then exit, and some exceptions only end a loop."""
    if isinstance(error, SystemExit):
        return (error.__context__ or error) if error.code else None
    return None if isinstance(error, StopIteration | GeneratorExit) else error


def is_control_flow(error: BaseException) -> bool:
    """Such as a search's `TrialPruned`. By Python's convention, an error's name says that it is."""
    names = (kind.__name__ for kind in type(error).__mro__)
    is_own_kind = isinstance(error, Exception) and type(error) is not Exception
    return is_own_kind and not any(name.endswith("Error") for name in names)


def text_of(error: BaseException) -> str:
    with suppress_ours(Exception):  # its `__str__` is the program's own
        return str(error)
    return ""


def _callers(error: BaseException) -> list[tuple[FrameType, int]]:
    """A trainer tells of an error that has yet to reach the program's line, the nearest first."""
    caller = error.__traceback__.tb_frame.f_back if error.__traceback__ else None
    stack = traceback.walk_stack(caller) if caller else ()
    # Above `pymonitor run` there is only its launcher.
    return list(itertools.takewhile(lambda each: not is_ours(each[0].f_code.co_filename), stack))


def _describe(error: BaseException) -> dict[str, Any]:
    text, _, quoted = text_of(error).partition(_QUOTED_TRACEBACK)
    frames = [*reversed(_callers(error)), *traceback.walk_tb(error.__traceback__)]
    own = [(frame.f_code.co_filename, line) for frame, line in frames]
    stack = [*own, *((file, int(line)) for file, line in _QUOTED_FRAME.findall(quoted))]
    file, line = users_line(reversed(stack))
    unindented = itertools.filterfalse(lambda each: each.startswith(" "), quoted.splitlines())
    text = " ".join([text, *unindented]).strip()[:_MAX_TEXT]
    return {"exception": type(error).__name__, "text": text, "file": file, "line": line}

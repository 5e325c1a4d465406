"""Sees the open recorders through the end of the process, and through a fork."""

import atexit
import multiprocessing.util
import os
import time
import weakref
from typing import Protocol

from pymonitor.telemetry.writer import DEFAULT_TIMEOUT, forget_writers, wait_for_closing_writers


class _Recorder(Protocol):
    def begin_last_close(self, deadline: float) -> None: ...

    def forget_parent(self) -> object:
        """Returns what the child has inherited and must not use."""


_open: weakref.WeakSet[_Recorder] = weakref.WeakSet()
# Never freed: freeing pinned memory is a CUDA call, which a forked DataLoader worker cannot make.
_inherited: list[object] = []
_exit_hook_pid: int | None = None


def register(recorder: _Recorder) -> None:
    global _exit_hook_pid
    _open.add(recorder)
    # A multiprocessing child leaves through os._exit(), past atexit.
    if _exit_hook_pid != os.getpid() and multiprocessing.parent_process():
        _exit_hook_pid = os.getpid()
        multiprocessing.util.Finalize(None, _close_all, exitpriority=0)


def unregister(recorder: _Recorder) -> None:
    _open.discard(recorder)


@atexit.register
def _close_all() -> None:
    deadline = time.monotonic() + DEFAULT_TIMEOUT
    for recorder in tuple(_open):
        recorder.begin_last_close(deadline)
    wait_for_closing_writers()


def _forget_parent() -> None:
    forget_writers()
    _inherited.extend(recorder.forget_parent() for recorder in tuple(_open))


os.register_at_fork(after_in_child=_forget_parent)

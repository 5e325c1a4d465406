"""One process under `pymonitor run`, or one block of `watch`, from its start to the report.

Nothing here imports torch or NumPy, since a program may first set the variables that they read.
"""

import contextlib
import os
import sys
from typing import TYPE_CHECKING, Any, ClassVar

from pymonitor.errors import raise_if_programs
from pymonitor.run.messages import Messages
from pymonitor.run.options import Options
from pymonitor.run.patches import Patches

if TYPE_CHECKING:
    from pymonitor.run.closing import RunReport
    from pymonitor.run.watcher import Watcher


class Session:
    current: ClassVar["Session | None"] = None  # a process has one at a time

    def __init__(self, options: Options, first_pid: int | None = None) -> None:
        self.options, self._first_pid = options, first_pid or os.getpid()
        self.messages = Messages(self._report_in_child, options)
        # Where the children list the runs that they have reported themselves.
        self._notes = options.folder / f".reported-{self._first_pid}"
        self._watcher: Watcher | None = None
        self._could_watch = True
        self._ending: BaseException | None = None
        self._patches = Patches(options, self._find_watcher, session=self)

    def begin(self) -> None:
        Session.current = self
        self._patches.apply()

    def begin_block(self) -> None:
        """In the middle of a program, which goes on after `end_block`."""
        from pymonitor.outputs.attempt import mark_earlier_as_idle

        mark_earlier_as_idle()
        self.begin()
        self._patches.apply_to_earlier()

    def end_block(self) -> list["RunReport"]:
        from pymonitor.outputs.attempt import mark_earlier_as_idle

        try:
            with contextlib.ExitStack() as even_if_interrupted:
                even_if_interrupted.callback(mark_earlier_as_idle)
                even_if_interrupted.callback(self.end)
                self.look_back()
            # A child may have written its report itself, and the block's result has that too.
            return self.messages.reports or self.messages.make_reports(not self._has_trained)
        finally:
            self._release()

    def make_reports(self) -> list["RunReport"]:
        """On the steps so far. Of several ranks, only the one that writes the steps has any."""
        if self._watcher:
            self._watcher.flush()
        return self.messages.make_reports(of_children=not self._has_trained)

    def note_ending(self, error: BaseException) -> None:
        """`error` is what has ended the program."""
        if isinstance(error, SystemExit) and not error.code:
            return
        # Not the same exit, whose traceback would keep the program's variables alive.
        self._ending = SystemExit(error.code) if isinstance(error, SystemExit) else error
        # A program that has no optimizer yet may have run out of memory for its model.
        if "torch" in sys.modules and (watcher := self._find_watcher()):
            watcher.note_crash(error)

    def look_back(self) -> None:
        """It must come before the exit handler that closes every recorder."""
        if self._watcher and self.messages.reporting_pid == os.getpid():
            self._watcher.look_at_unfinished_step(self._ending)

    def end(self) -> None:
        Session.current = None
        try:
            self._patches.undo()
        finally:
            if self._watcher:
                self._watcher.close()
            self.messages.restore_logging()
        if self.messages.reporting_pid == os.getpid():
            self._report()
        self.messages.end_notifications()

    def __reduce__(self) -> tuple[Any, ...]:
        return _watch_spawned_child, (self.options, self._first_pid)

    @property
    def _has_trained(self) -> bool:
        return self._watcher is not None and self._watcher.has_seen_training

    def _release(self) -> None:
        """The hooks that wait for an import keep this session alive."""
        self.messages.reports = []
        watcher, self._watcher, self._ending = self._watcher, None, None
        if watcher:
            watcher.release()

    def _find_watcher(self) -> "Watcher | None":
        if self._watcher is None:
            try:
                from pymonitor.run.watcher import Watcher

                self._watcher = Watcher(self.options, self.messages)
            except Exception as error:  # such as a module of the program's that hides one we need
                raise_if_programs(error)
                self._patches.undo()
                self._could_watch = False
                self.messages.say(f"cannot watch this program ({error!r}).")
        return self._watcher

    def _report_in_child(self) -> None:
        from multiprocessing.util import Finalize

        # A child leaves through os._exit(), past atexit.
        Finalize(None, self.look_back, exitpriority=1)
        Finalize(None, self.end, exitpriority=-1)

    def _report(self) -> None:
        messages = self.messages
        has_trained = messages.report()
        if self._first_pid != os.getpid():
            messages.note_reported(self._notes)
            return
        has_trained = has_trained or self._has_trained
        if self._could_watch and not (has_trained or messages.report_children(self._notes)):
            text = "saw no step of a torch.optim.Optimizer, so there is nothing to report."
            if not self._ending and self.options.way_in == "command":
                text += " If another command does the training, put `pymonitor run` before that."
            messages.say_nothing_trained(text, self._ending)
        with contextlib.suppress(OSError):
            self._notes.unlink()


def _watch_spawned_child(options: Options, first_pid: int) -> None:
    """It may be a rank, or only a loader's worker, which has nothing to report."""
    session = Session(options._replace(block_thread=None), first_pid)
    session.messages.reporting_pid = 0
    session.begin()

"""A run's identity, and the folder that belongs to it.

Note [A run finds its folder]: another run may take a folder's place whenever its steps file is not
locked. So no path is trusted for longer than that lock, and whatever is written afterwards goes
to the folder whose header has this run's identity, wherever that is by then.
"""

import contextlib
import math
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from pymonitor.formats import run_folders, steps
from pymonitor.messages import WarnOnce, say
from pymonitor.outputs import moving
from pymonitor.outputs.append_file import AppendFile
from pymonitor.outputs.locks import locked_folder
from pymonitor.records import IDENTITY_LENGTH

# A write that holds the file for longer is stuck on the disk, and must not hold up a close.
_RELEASE_SECONDS = 1.0


class RunFolder:
    """Any thread may call it.

    Attributes:
        home: The `log_dir` with the run's name and rank, or `None` if nothing is written.
        identity: It is empty until the run has had a folder, and `None` if the run was resumed
            from a checkpoint that is older than identities.
        is_shared: Whether other ranks have the identity too, so that it cannot change.
        is_settled: False if the next step has to find the folder first.
        last_step: The latest in the steps file. It is infinite if another wrapper wrote that.
        path: Where the run was last seen.
    """

    def __init__(self, identity: str | None = "") -> None:
        self.home: Path | None = None
        self.path: Path | None = None
        self.identity = identity
        self.is_shared = self.is_settled = False
        self.last_step: float | None = None
        self._made_at = time.time()
        self._steps: AppendFile | None = None
        self._size_left: int | None = None  # when it let go of the steps file
        self._lock, self._warnings = threading.RLock(), WarnOnce()

    @classmethod
    def found_at(cls, path: Path) -> "RunFolder":
        """Of another process's run."""
        folder = cls(run_folders.identity_of(path))
        folder.home = folder.path = path
        return folder

    def is_at(self, home: Path) -> bool:
        return self.home is not None and os.path.realpath(self.home) == os.path.realpath(home)

    @contextlib.contextmanager
    def steps_file(self) -> Iterator[AppendFile]:
        with self._lock:
            self.claim()
            assert self._steps is not None
            yield self._steps

    def claim(self) -> Path:
        """Locks the run's steps file until `release`, and returns the folder."""
        assert self.home is not None
        with self._lock:
            if self._steps and self._steps.is_deleted():
                message = f"pymonitor: {self.path} was deleted. The run goes on in a new file."
                self._warnings.warn_once("deleted", message)
                self.release()
            if self._steps is None:
                with locked_folder(self.home):
                    self._steps, news = self._open(self.home)
                for text in news:  # outside the lock, since a handler can block
                    say(f"pymonitor: {text}")
            assert self.path is not None
            return self.path

    def release(self) -> None:
        self.is_settled = False
        if self._lock.acquire(timeout=_RELEASE_SECONDS):
            try:
                if file := self._steps:
                    self._steps, self._size_left = None, file.size()
                    file.close()
            finally:
                self._lock.release()

    def resume(self, identity: str | None) -> None:
        """The next step continues the run with this identity, and makes it the newest."""
        self.release()
        self.identity, self._size_left, self._made_at = identity, None, time.time()

    @contextlib.contextmanager
    def find(self) -> Iterator[Path | None]:
        """For a file beside the steps, which stay where they are until the block ends."""
        if self.home is None:
            yield None
            return
        with locked_folder(self.home):
            own = self.locate()
            if own is None and not (self.home / steps.FILE_NAME).exists() and self.path is None:
                own = self.home  # a rank on a machine that does not see the first rank's files
            yield None if own and self._was_continued(own) else own

    def locate(self) -> Path | None:
        if not (self.home and self.identity):
            return None
        if self.path and run_folders.identity_of(self.path) == self.identity:
            return self.path
        runs = run_folders.runs_in(self.home)
        return next((run for run in runs if run_folders.identity_of(run) == self.identity), None)

    def _was_continued(self, own: Path) -> bool:
        """Whether another wrapper has resumed the run since this one let go of it."""
        is_released = self._steps is None and self._size_left is not None
        return is_released and (own / steps.FILE_NAME).stat().st_size != self._size_left

    def _open(self, home: Path) -> tuple[AppendFile, list[str]]:
        """Also returns what to tell the user."""
        own = self.locate()
        is_resume, file = self._size_left is None, None
        if own and not self._was_continued(own):
            file = AppendFile.locked(own / steps.FILE_NAME)
        if not self.identity or (own and not file and not self.is_shared):
            # Two wrappers that go on from one checkpoint are two runs.
            self.identity = os.urandom(IDENTITY_LENGTH // 2).hex()
        if own and file:
            self.last_step = math.inf if is_resume else self.last_step
            if own == home or not is_resume:
                self.path = own
                return file, []
        with contextlib.ExitStack() as on_failure:
            if file:
                on_failure.callback(file.close)
            self.path, room, news = _make_room(home, may_displace=is_resume)
            on_failure.callback(room.close)
            if own and file:
                moving.move_run(own, self.path)
                moving.remove_if_empty(own)
                room.close()
                news.append(f"the checkpoint's run was in {own}, and goes on in {self.path}.")
            else:
                room.clear()
                room.write(steps.header_line(self.identity, self._made_at).encode())
                file, self.last_step = room, None
            on_failure.pop_all()
        return file, news


def check_writable(home: Path) -> None:
    """So that a folder that cannot be used fails before training. It moves and locks nothing."""
    with locked_folder(home), contextlib.closing(AppendFile(home / steps.FILE_NAME)) as file:
        _holds_steps(file, home)
        if not file.size():
            file.write(steps.header_line().encode())


def _make_room(home: Path, may_displace: bool) -> tuple[Path, AppendFile, list[str]]:
    """A folder, its locked steps file with no run in it, and what to tell the user."""
    folder = home
    news: list[str] = []
    while True:
        if file := AppendFile.locked(folder / steps.FILE_NAME):
            with contextlib.ExitStack() as unless_free:
                unless_free.callback(file.close)
                is_used = _holds_steps(file, folder)
                if not (is_used or (may_displace and moving.files_beside_steps(folder))):
                    unless_free.pop_all()
                    return folder, file, news
                if may_displace:
                    moving.move_run(
                        folder, moved := moving.unused_subfolder(home, run_folders.EARLIER)
                    )
                    news.append(f"{home} held another run, which has moved to {moved}.")
                    continue
        folder = moving.unused_subfolder(home, "{}")
        news.append(
            f"another run is using {home}, so this one writes to {folder}. If both are wrappers "
            "of your own, give each a name=, or close() the earlier one."
        )


def _holds_steps(file: AppendFile, folder: Path) -> bool:
    """Raises if we may not write to the file."""
    header, newline, rest = file.read(0, 4096).partition(b"\n")
    if not newline and steps.may_be_torn_header(header):
        return False
    version = steps.header_in(header).get("version")
    if version is None:
        raise FileExistsError(f"{folder / steps.FILE_NAME} was not written by pymonitor")
    if version > steps.VERSION:
        raise FileExistsError(
            f"{folder / steps.FILE_NAME} has format version {version}, from a newer release"
        )
    return bool(rest)

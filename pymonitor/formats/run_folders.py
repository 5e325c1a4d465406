"""Which runs a `log_dir` holds, and which is the newest. docs/reference.md describes the layout."""

import contextlib
import hashlib
import os
import re
from pathlib import Path

from pymonitor.formats import steps
from pymonitor.records import IDENTITY_LENGTH

EARLIER = "earlier-{}"  # the subfolder that a run is moved to when another takes its place
_EARLIER = re.compile(EARLIER.format(r"\d+"))
# Of the run that began while the folder was in use.
_NUMBERED = re.compile(r"\d+")
_OTHER_OPTIMIZER = re.compile(r"optimizer[1-9]\d*")
_OTHER_RANK = re.compile(r"rank-\d+")
# The header, and enough of the first step to hold its time.
_HEAD_BYTES = 1024
_BLOCK_BYTES = 2**20
_TIME = re.compile(rb'"time":(\d+\.?\d*)')


def runs_in(home: Path) -> list[Path]:
    """The folders of the runs that were given this `log_dir`, roughly from the newest."""
    others = [*_subfolders(home, _EARLIER), *_subfolders(home, _NUMBERED)]
    return [home] * _holds_run(home) + others[::-1]


def earlier_runs(home: Path) -> list[Path]:
    return _subfolders(home, _EARLIER)


def identity_of(folder: Path) -> str | None:
    """A run of the first release has none in its header, so its first step stands for one."""
    header, _, rest = _head(folder).partition(b"\n")
    if identity := steps.header_in(header).get("run"):
        return str(identity)
    digest = hashlib.sha256(rest.partition(b"\n")[0]).hexdigest()
    return digest[:IDENTITY_LENGTH] if rest and steps.header_in(header) else None


def from_last(folder: Path, text: str) -> bytes:
    """What the steps file holds from the last such text on, up to a line's length, or nothing."""
    with contextlib.suppress(OSError), (folder / steps.FILE_NAME).open("rb") as file:
        for end in range(file.seek(0, os.SEEK_END), 0, -_BLOCK_BYTES):
            file.seek(max(end - _BLOCK_BYTES, 0))
            block = file.read(min(end, _BLOCK_BYTES) + len(text) - 1)
            if (at := block.rfind(text.encode())) >= 0:
                return (block[at:] + file.read(_HEAD_BYTES))[:_HEAD_BYTES]
    return b""


def find_without_identity(home: Path, losses: list[float]) -> str:
    """The identity of the run that wrote a checkpoint of the first release, or the empty string.

    `losses` is any that the checkpoint has kept exactly, with the most telling first.
    """
    runs = list(filter(_predates_identities, runs_in(home)))
    holding = (run for loss in losses for run in runs if from_last(run, f'"loss":{loss!r},'))
    found = next(holding if losses else iter(runs), None)
    return (found and identity_of(found)) or ""


def newest_runs(home: Path) -> list[Path]:
    """The folder that a report on `home` is about, or several that have an equal claim."""
    subfolders = [path for path in _subfolders(home) if _holds_run(home) and not _is_part(path)]
    numbered = [path for path in subfolders if _NUMBERED.fullmatch(path.name)]
    newest = max([home, *numbered], key=_began) if numbered else home
    # Wrappers with a name= that were made after its last step belong to a later program.
    named = [path for path in subfolders if path not in numbered and _began(path) > ended(newest)]
    return named or [newest]


def other_optimizers(home: Path) -> list[Path]:
    """Those of the newest run's program, and none that an earlier program left."""
    if not (_holds_run(home) and (others := _subfolders(home, _OTHER_OPTIMIZER))):
        return []
    began = min(map(_began, newest_runs(home)))
    return [path for path in others if max(map(ended, newest_runs(path))) >= began]


def _is_part(folder: Path) -> bool:
    return any(kind.fullmatch(folder.name) for kind in (_EARLIER, _OTHER_OPTIMIZER, _OTHER_RANK))


def _subfolders(home: Path, kind: re.Pattern[str] | None = None) -> list[Path]:
    folders = (path.parent for path in home.glob(f"*/{steps.FILE_NAME}"))
    runs = (f for f in folders if (not kind or kind.fullmatch(f.name)) and _holds_run(f))
    return sorted(runs, key=lambda folder: (len(folder.name), folder.name))


def _holds_run(folder: Path) -> bool:
    return bool(steps.header_in(_head(folder).partition(b"\n")[0]))


def _predates_identities(folder: Path) -> bool:
    header, _, rest = _head(folder).partition(b"\n")
    return bool(rest) and "run" not in steps.header_in(header)


def _began(folder: Path) -> float:
    """When it was last started or resumed. A file's own times would not survive a copy."""
    return _first_time(from_last(folder, steps.RESUME_START) or _head(folder))


def ended(folder: Path) -> float:
    """When it took its last step, or else when it began, if that line is torn."""
    return _first_time(from_last(folder, '\n{"step":')) or _began(folder)


def has_steps(folder: Path) -> bool:
    return bool(_head(folder).partition(b"\n")[2])


def _first_time(lines: bytes) -> float:
    """A step has its time before any metric, which may be named "time" too."""
    return float(time[1]) if (time := _TIME.search(lines)) else 0.0


def _head(folder: Path) -> bytes:
    with contextlib.suppress(OSError), (folder / steps.FILE_NAME).open("rb") as file:
        return file.read(_HEAD_BYTES)
    return b""

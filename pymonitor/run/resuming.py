"""Which run a program resumes, and at which step.

Its checkpoints must stay as they would be without us, so they cannot carry the run's identity.
Instead the run records a fingerprint of each state that the program gives to `torch.save`, which
waits for the device anyway. `state_dict` does not, and some programs call it on every step.
"""

import contextlib
import hashlib
import itertools
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from pymonitor.backends import devices
from pymonitor.formats import run_folders, steps
from pymonitor.guard.monitor import Monitor
from pymonitor.guard.step import Guard
from pymonitor.model import shards
from pymonitor.model.parameters import Parameters
from pymonitor.outputs.run_files import RunFiles, wait_for_writers_leaving
from pymonitor.outputs.steps_file import append_lines
from pymonitor.records import IDENTITY_LENGTH

# Each is one read from a device. One tensor is too few, since an unused row's moments stay zero.
_SAMPLED_TENSORS = 16
# A checkpoint has its optimizer near the top, and a saved data set is not worth searching.
_MAX_DEPTH, _MAX_ITEMS = 3, 32
# Each may have to be read to its start, and a resume follows its run closely.
_MAX_NEIGHBOURS = 8


def holds_optimizer(saved: object, depth: int = _MAX_DEPTH) -> bool:
    """Or an optimizer's `state_dict`. It runs no method of the program's own."""
    if isinstance(saved, Optimizer) or (
        isinstance(saved, dict) and dict.__contains__(saved, "param_groups")
    ):
        return True
    if isinstance(saved, dict):
        items: Any = dict.values(saved)
    else:
        items = saved if type(saved) in (list, tuple) else ()
    parts = itertools.islice(items, _MAX_ITEMS if depth else 0)
    return any(holds_optimizer(part, depth - 1) for part in parts)


def note_saving(monitor: Monitor) -> None:
    """The program is about to save the optimizer's state."""
    guard, files = monitor.guard, monitor.plug_in("files")
    if files.writes and monitor.recorder.writer:
        state = _fingerprint(guard.optimizer, guard.model.parameters)
        with contextlib.suppress(OSError):  # a full disk is reported by the outputs
            append_lines(files.folder, steps.saved_line(state, guard.first_step + guard.steps))


def resume(guard: Guard, files: RunFiles, default_folder: Path | None) -> int:
    """Joins the run that saved the state which the program has loaded, and returns the next step.

    `default_folder` is the program's, if it was given no `--log-dir`.
    """
    optimizer, parameters, step = guard.optimizer, guard.model.parameters, None
    if files.writes and (home := files.folder.home):
        wait_for_writers_leaving(home)
        state = _fingerprint(optimizer, parameters)
        if saved := _find_saved(home, state):
            files.folder.identity, step = saved
        elif default_folder:
            step = _find_step_nearby(default_folder, home, state)
    return step or _count_steps(optimizer, parameters)


def _fingerprint(optimizer: Optimizer, parameters: Parameters) -> str:
    """Of the optimizer's state, or of the weights if it keeps none. It waits for the device."""
    states = [optimizer.state.get(param) for param in parameters.tensors]
    entries = [
        state[key] for state in states if isinstance(state, dict) for key in sorted(state, key=str)
    ]
    tensors = [t for t in entries if isinstance(t, Tensor) and t.ndim] or parameters.tensors
    spread = tensors[:: len(tensors) // _SAMPLED_TENSORS + 1]
    dense = [t for t in map(shards.local, spread) if t.numel() and not t.is_sparse]
    with devices.waits_allowed(parameters.device):
        sample = [t.detach()[tuple(size // 2 for size in t.shape)].item() for t in dense]
    text = repr((sample, _count_steps(optimizer, parameters)))
    return hashlib.sha256(text.encode()).hexdigest()[:IDENTITY_LENGTH]


def _count_steps(optimizer: Optimizer, parameters: Parameters) -> int:
    """By its own counters, which leave out the steps that a loss scaler or a guard skipped."""
    holders: list[Any] = [*optimizer.state.values(), *optimizer.param_groups]
    counters = [holder.get("step") for holder in holders if isinstance(holder, dict)]
    with devices.waits_allowed(parameters.device):
        counts = [c.item() if isinstance(c, Tensor) and c.numel() == 1 else c for c in counters]
    return int(max((c for c in counts if isinstance(c, int | float) and 0 < c < 2**53), default=0))


def _find_saved(home: Path, state: str) -> tuple[str, int] | None:
    """The identity of the run that saved the state with this fingerprint, and its next step."""
    for run in run_folders.runs_in(home):
        step = steps.step_in_saved_line(run_folders.from_last(run, steps.saved_start(state)))
        if step is not None and (identity := run_folders.identity_of(run)):
            return identity, step
    return None


def _find_step_nearby(folder: Path, home: Path, state: str) -> int | None:
    """Without `--log-dir`, each start gets a new `folder`, and `home` is that or lies in it."""
    homes = [other / home.relative_to(folder) for other in folder.parent.glob("*")]
    for other in sorted(homes, key=run_folders.ended, reverse=True)[:_MAX_NEIGHBOURS]:
        if saved := _find_saved(other, state):
            return saved[1]
    return None

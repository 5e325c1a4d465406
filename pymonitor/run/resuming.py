"""Which run a program resumes, and at which step.

Its checkpoints must stay as they would be without us, so they cannot carry the run's identity.
Instead the run records a fingerprint of each state that the program gives to `torch.save`, which
waits for the device anyway. `state_dict` does not, and some programs call it on every step.

A fine-tune with the same optimizer, rate and data, from a checkpoint that has an optimizer, cannot
be told from a resume.
"""

import contextlib
import hashlib
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from pymonitor.backends import devices
from pymonitor.backends.scalars import Scalar
from pymonitor.capture import tensor_hashes
from pymonitor.capture.resuming import AtLoad, count_steps, read
from pymonitor.capture.schedules import LoadedRates
from pymonitor.errors import suppress_ours
from pymonitor.formats import run_folders, steps
from pymonitor.formats.resumes import AtSave
from pymonitor.guard.monitor import Monitor
from pymonitor.model import shards
from pymonitor.model.parameters import Parameters
from pymonitor.outputs.run_files import wait_for_writers_leaving
from pymonitor.outputs.run_folder import RunFolder
from pymonitor.outputs.steps_file import append_lines
from pymonitor.records import IDENTITY_LENGTH
from pymonitor.run.options import Options

# Each is one read from a device. One tensor is too few, since an unused row's moments stay zero.
_SAMPLED_TENSORS = 16
# A checkpoint has its optimizer near the top, and a saved data set is not worth searching.
_MAX_DEPTH, _MAX_ITEMS = 3, 32
# Each may have to be read to its start, and a resume follows its run closely.
_MAX_NEIGHBOURS = 8
# Every start looks for its weights among the saves, so it reads only the last 10,000 steps or so.
_TAIL_BYTES = 4 * 2**20
# On the same task, a batch's loss is above the last by less than this share of it, or of its fall.
_SAME_TASK_SHARE = 0.5
# A schedule changes the rate by less than this share in a step, and a fine-tune by more.
_NEXT_RATE = 0.25


def optimizers_in(saved: object, depth: int = _MAX_DEPTH) -> list[Any]:
    """And results of an optimizer's `state_dict`. It runs no method of the program's own."""
    if isinstance(saved, Optimizer) or (
        isinstance(saved, dict) and dict.__contains__(saved, "param_groups")
    ):
        return [saved]
    return [found for part in _parts_of(saved, depth) for found in optimizers_in(part, depth - 1)]


def holds_weights(saved: object, names: Sequence[str], depth: int = _MAX_DEPTH) -> bool:
    """Whether it has a model, or a `state_dict` with the last of these parameters."""
    if isinstance(saved, nn.Module):
        return True
    if isinstance(saved, dict) and isinstance(next(iter(dict.values(saved)), None), Tensor):
        keys = (key for key in dict.keys(saved) if type(key) is str)
        if any(key.endswith(name) or name.endswith(key) for key in keys for name in names[-1:]):
            return True
    return any(holds_weights(part, names, depth - 1) for part in _parts_of(saved, depth))


def note_saving(monitor: Monitor, has_optimizer: bool, fingerprint: Callable[[], str]) -> None:
    """The program is about to save the optimizer's state, or only its weights."""
    guard, files = monitor.guard, monitor.plug_in("files")
    if has_optimizer:
        monitor.note_save()
    if files.writes and monitor.recorder.writer:
        state = fingerprint()
        at_save = monitor.plug_in("resumes").at_save()
        at_save = at_save and at_save._replace(is_weights_alone=not has_optimizer)
        line = steps.saved_line(state, guard.first_step + guard.steps, at_save)
        with suppress_ours(OSError):  # a full disk is reported by the outputs
            append_lines(files.folder, line)


def note_saving_of_freed(saved: list[Any], state_id: int, folder: RunFolder, step: int) -> None:
    """A function may return an optimizer's `state_dict`, which shares each parameter's state."""
    for state_dict in saved:
        states = state_dict.get("state") if type(state_dict) is dict else None
        if type(states) is dict and state_id in map(id, states.values()) and folder.home:
            groups = state_dict["param_groups"]
            listed = [states.get(number) for group in groups for number in group["params"]]
            line = steps.saved_line(fingerprint_of(listed, groups, []), step)
            wait_for_writers_leaving(folder.home)
            with suppress_ours(OSError), contextlib.ExitStack() as stack:
                stack.callback(folder.release)
                append_lines(folder, line)


class Start(NamedTuple):
    """What a program has towards its first step."""

    at_load: AtLoad | None  # if its optimizer has been loaded
    fingerprint: Callable[[], str]  # as `note_saving` was given it
    loss: Scalar | None
    epoch_batches: int | None
    step: int | None = None  # if the program keeps a count of its own
    is_earlier: bool = False  # its optimizer was there before us, and may never have been loaded


def resume(monitor: Monitor, options: Options, start: Start) -> int:
    """Joins the run that saved what the program has loaded, and returns the next step."""
    guard, files = monitor.guard, monitor.plug_in("files")
    optimizer, found = guard.optimizer, None
    if files.writes and (home := files.folder.home) and not devices.is_any_capturing():
        wait_for_writers_leaving(home)
        own = run_folders.runs_in(home)
        runs = own + _runs_nearby(options, home)
        if start.at_load:
            # A program may also go on from a save of its own, with a new model and optimizer.
            every = runs + ([options.folder] if home != options.folder else [])
            found = _find_state(every, start.fingerprint())
        found = found or _find_weights(runs[:_MAX_NEIGHBOURS], optimizer, start)
        if found:
            run, monitor.plug_in("resumes").saved = found
            if run in own:
                files.folder.identity = run_folders.identity_of(run)
    if found and found[1].step:
        return found[1].step
    if start.step is not None:
        return start.step
    return count_steps([*optimizer.state.values(), *optimizer.param_groups]) if start.at_load else 0


def _parts_of(saved: object, depth: int) -> Iterator[Any]:
    if isinstance(saved, dict):
        items: Any = dict.values(saved)
    else:
        items = saved if type(saved) in (list, tuple) else ()
    return itertools.islice(items, _MAX_ITEMS if depth else 0)


def fingerprint(optimizer: Optimizer, parameters: Parameters) -> str:
    states = [optimizer.state.get(param) for param in parameters.tensors]
    return fingerprint_of(states, optimizer.param_groups, parameters.tensors)


def fingerprint_of(states: list[Any], groups: list[Any], weights: list[Tensor]) -> str:
    """Of the parameters' states, or of the weights if there are none. It waits for the device."""
    entries = [
        state[key] for state in states if isinstance(state, dict) for key in sorted(state, key=str)
    ]
    tensors = [t for t in entries if isinstance(t, Tensor) and t.ndim] or weights
    spread = tensors[:: len(tensors) // _SAMPLED_TENSORS + 1]
    dense = [t for t in map(_stored_part, spread) if t.numel() and not t.is_sparse]
    sample = [read(t.detach()[tuple(size // 2 for size in t.shape)]) for t in dense]
    text = repr((sample, count_steps([*states, *groups])))
    return hashlib.sha256(text.encode()).hexdigest()[:IDENTITY_LENGTH]


def _stored_part(tensor: Any) -> Tensor:
    """A quantized state, such as torchao's, cannot be indexed, but the codes inside it can."""
    part: Any = shards.local(tensor)
    while hasattr(part, "__tensor_flatten__"):
        part = getattr(part, part.__tensor_flatten__()[0][0])
    return part  # type: ignore[no-any-return]


def _runs_nearby(options: Options, home: Path) -> list[Path]:
    """Without `--log-dir`, each start gets a new folder, and `home` is that or lies in it."""
    if not options.is_named_by_clock:
        return []
    others = set(options.folder.parent.glob("*")) - {options.folder}
    homes = sorted((other / home.relative_to(options.folder) for other in others), key=_written_at)
    runs = map(run_folders.runs_in, reversed(homes))
    return list(itertools.islice(itertools.chain.from_iterable(runs), _MAX_NEIGHBOURS))


def _written_at(home: Path) -> float:
    with contextlib.suppress(OSError):
        return (home / steps.FILE_NAME).stat().st_mtime
    return 0


def _find_state(runs: list[Path], state: str) -> tuple[Path, AtSave] | None:
    """The run that saved the optimizer's state with this fingerprint."""
    for run in runs:
        line = run_folders.from_last(run, steps.saved_start(state)).partition(b"\n")[0]
        if (saved := next(steps.saves_in(line), None)) and run_folders.identity_of(run):
            return run, saved._replace(is_weights_alone=False)
    return None


def _find_weights(
    runs: list[Path], optimizer: Optimizer, start: Start
) -> tuple[Path, AtSave] | None:
    """The run that saved these weights, if the program goes on with its task and its settings."""
    layout, weights = tensor_hashes.layout_of(optimizer), None
    for run in runs:
        saves = [s for s in steps.saves_in(_tail_of(run)) if s.layout == layout and s.weights]
        if saves and weights is None:
            weights = tensor_hashes.hashes_of(tensor_hashes.sample_weights(optimizer))
        # The optimizer may have gone into a file of its own.
        matches = (s for s in saves if tensor_hashes.are_alike(s.weights, weights or ()))
        if saved := min(matches, key=lambda each: each.is_weights_alone, default=None):
            return None if _is_fine_tune(saved, optimizer, start) else (run, saved)
    return None


def _is_fine_tune(saved: AtSave, optimizer: Optimizer, start: Start) -> bool:
    """It has another rate, another loader, or a loss that shows other data."""
    rate = LoadedRates.of(optimizer).rate
    known = [each for each in (*saved.first_lrs[:1], saved.lr, saved.next_lr) if each is not None]
    if rate is not None and not any(math.isclose(rate, r, rel_tol=_NEXT_RATE) for r in known):
        return True
    if (before := saved.epoch_batches) and (now := start.epoch_batches):
        # A loader that goes on in the middle of an epoch may have only the rest of it.
        fewest = 1 if saved.steps_in_epoch else before
        if not fewest <= now <= before:
            return True
    if start.loss is None or saved.loss is None or saved.highest_loss is None:
        return False
    loss = read(start.loss) if isinstance(start.loss, Tensor) else start.loss
    room = max(abs(saved.loss), saved.highest_loss - saved.loss) * _SAME_TASK_SHARE
    return bool(loss > saved.loss + room)


def _tail_of(run: Path) -> bytes:
    with contextlib.suppress(OSError), (run / steps.FILE_NAME).open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        return file.read()
    return b""

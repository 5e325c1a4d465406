"""Saves bad batches, and loads them again. docs/reference.md describes the file."""

import collections
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pymonitor import pytree
from pymonitor.formats import own_files
from pymonitor.records import StepRecord

FOLDER = "incidents"
FORMAT = "pymonitor.incident"
VERSION = 1
SIGNATURE = FORMAT.encode()
MAX_FILES = 5
MAX_BYTES = 512 * 2**20

_NAME = re.compile(rf"({own_files.PREFIX})?step-\d+(-rank-\d+)?\.pt")

# `weights_only=True` takes no named tuple, so one is saved as a dict under this key.
_FIELDS = "__fields__"


class Fields(dict[str, Any]):
    """Stands for a named tuple or a dataclass."""


pytree.register_dict(Fields)


class Incidents:
    def __init__(self, job_rank: int) -> None:
        self._suffix = f"-rank-{job_rank}.pt" if job_rank else ".pt"
        self.is_full = False

    def save(self, folder: Path, record: StepRecord, batches: list[Any], size: int) -> None:
        """`batches` are private copies: a view would take all of its storage along."""
        # Counted on disk, so that the limits hold across restarts and ranks.
        sizes = [path.stat().st_size for path in saved_in(folder)]
        self.is_full = len(sizes) >= MAX_FILES
        if self.is_full or sum(sizes) + size > MAX_BYTES:
            return
        incident = {
            "format": FORMAT,
            "version": VERSION,
            "step": record.step,
            "reason": record.reason,
            "batches": _plain(batches),
        }
        path = folder / FOLDER / f"step-{record.step}{self._suffix}"
        with own_files.replacing(path, SIGNATURE) as file:
            torch.save(incident, file)


def saved_in(folder: Path) -> list[Path]:
    """A copy under a name of the user's own is theirs."""
    named = (path for path in folder.glob(f"{FOLDER}/*.pt") if _NAME.fullmatch(path.name))
    return [path for path in named if own_files.is_ours(path, SIGNATURE)]


def load(path: str | os.PathLike[str], device: torch.device) -> tuple[int, list[Any]]:
    """The step, and its micro-batches."""
    try:
        incident = torch.load(path, map_location=device, weights_only=True)
    except OSError:
        raise
    except Exception as error:
        raise ValueError(f"{path} is not an incident file, or is damaged") from error
    if not isinstance(incident, dict) or incident.get("format") != FORMAT:
        raise ValueError(f"{path} is not an incident file")
    if incident["version"] > VERSION:
        raise ValueError(f"{path} is from a newer release, so upgrade pymonitor")
    return incident["step"], _rebuilt(incident["batches"])


def _plain(tree: Any) -> Any:
    """What `weights_only=True` can load."""
    return pytree.map_leaves(_plain_item, tree, is_leaf=lambda item: isinstance(item, dict))


def _plain_item(item: Any) -> Any:
    if isinstance(item, np.ndarray):
        return torch.from_numpy(item) if item.dtype.kind in "biufc" else None
    if isinstance(item, torch.Tensor):
        return item
    if isinstance(item, dict):
        plain = {k if type(k) is int else str(k): _plain(value) for k, value in item.items()}
        return {_FIELDS: plain} if isinstance(item, Fields) else plain
    # Subclasses, such as enums and NumPy's scalars, would not load.
    return next((kind(item) for kind in (bool, int, float, str) if isinstance(item, kind)), None)


def _rebuilt(tree: Any) -> Any:
    return pytree.map_leaves(_rebuilt_item, tree, is_leaf=_has_fields)


def _rebuilt_item(item: Any) -> Any:
    if not _has_fields(item):
        return item
    fields = _rebuilt(item[_FIELDS])
    return collections.namedtuple("Batch", fields, rename=True)(*fields.values())


def _has_fields(item: Any) -> bool:
    return isinstance(item, dict) and _FIELDS in item

"""The ranks that share a verdict."""

from collections.abc import Sequence
from typing import Any

import torch

from pymonitor.backends.base import Backend
from pymonitor.backends.measurement import Measurement
from pymonitor.model.table import Rows


class Ranks:
    """One process, which has nothing to do."""

    group: Any = None
    is_leader = True  # whether this rank speaks for its group
    leader: int | None = None  # the job's number for the rank that does, if there are several

    def add_up(self, measured: Measurement, backend: Backend) -> None:
        pass

    def on_any_rank(self, flags: list[bool]) -> list[bool]:
        return flags

    def mean_of(self, number: float) -> float:
        """Every rank must ask."""
        return number

    def count_on_this_machine(self) -> int:
        """Every rank must ask."""
        return 1

    def from_leader(self, numbers: Sequence[int]) -> list[int]:
        """Every rank must ask, with as many numbers."""
        return list(numbers)

    def replicated(self, rows: Rows, device: torch.device) -> Sequence[bool]:
        """For each parameter, whether another rank should hold the same values."""
        return ()

    def obstacle(self, device: torch.device) -> str | None:
        """Why adding up a measurement on this device makes the host wait."""
        return None

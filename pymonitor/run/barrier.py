"""Makes sure that every rank is taking a step, before any of them enters our collective.

A program may let each rank decide for itself, as in `if loss.isfinite(): optimizer.step()`. Our
collective would then meet the program's next one, and the job would hang or abort. So the ranks
first count themselves in the group's store, where a wait can be given up.
"""

import os
import time
from collections.abc import Callable
from typing import Any

from pymonitor.distributed.ranks import Ranks

# By whether it guards, which is worth a longer wait.
PATIENCE_SECONDS = {False: 10.0, True: 60.0}
_ONE_DROPPED = 2**24  # more than there are ranks, so that one sum holds both counts
_SHORTEST_SLEEP_SECONDS, _LONGEST_SLEEP_SECONDS = 5e-5, 0.05


class StepBarrier:
    def __init__(self, store: Any, size: int, key: str, patience: float) -> None:
        self._store, self._size, self._patience = store, size, patience
        self._sum, self._outcome = f"pymonitor/{key}/arrivals", f"pymonitor/{key}/outcome"
        self._steps = self._sum_before = 0
        store.compare_set(self._outcome, "", "0")

    @classmethod
    def of(cls, ranks: Ranks, guards: bool) -> "StepBarrier":
        """Call it on every rank, at the end of a step that all are taking."""
        # A fresh key, since torchrun keeps its store when it restarts a job.
        bits = ranks.on_any_rank([ranks.is_leader and byte > 127 for byte in os.urandom(64)])
        key = "".join(str(int(bit)) for bit in bits)
        return cls(ranks.group.get_group_store(), ranks.group.size(), key, PATIENCE_SECONDS[guards])

    def are_all_here(self, dropped: int, is_device_done: Callable[[], bool]) -> bool:
        """Every rank gets the same answer. Do not ask again after a `False`.

        Args:
            dropped: How often this rank has cleared unused gradients since its last step. On a
                device, a rank that left out one step can get to the next without any wait.
            is_device_done: Whether the backward pass is over. Until it is, another rank may merely
                be busy, as with a checkpoint.
        """
        store, last, this = self._store, str(self._steps), str(self._steps + 1)
        parted, share = f"parted after {last}", 1 + dropped * _ONE_DROPPED
        arrivals = store.add(self._sum, share) - self._sum_before
        outcome = last
        if arrivals % _ONE_DROPPED == self._size:
            outcome = self._conclude(last, this if arrivals == share * self._size else parted)
        began = waiting_since = time.monotonic()
        while outcome == last:
            if not is_device_done():
                waiting_since = time.monotonic()
            if time.monotonic() - waiting_since > self._patience:
                outcome = self._conclude(last, parted)
                break
            pause = (time.monotonic() - began) / 8
            time.sleep(min(max(pause, _SHORTEST_SLEEP_SECONDS), _LONGEST_SLEEP_SECONDS))
            outcome = store.get(self._outcome).decode()
        self._steps += 1
        self._sum_before += share * self._size
        # The ranks may have parted on the next step, if this one was slow to read.
        return outcome in (this, f"parted after {this}")

    def leave(self) -> None:
        """In place of `are_all_here`, which then gives the other ranks a `False` at once."""
        self._conclude(str(self._steps), f"parted after {self._steps}")

    def _conclude(self, last: str, outcome: str) -> str:
        """The first to conclude decides for all, since the last may arrive as another gives up."""
        return str(self._store.compare_set(self._outcome, last, outcome).decode())

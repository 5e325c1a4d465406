"""One rank takes longer over each step than the others, which wait for it.

See Note [A rank's own time].
"""

import functools
import math
import time
import zlib
from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np
from torch import distributed as dist

from pymonitor.backends import devices
from pymonitor.backends.measurement import StepInputs
from pymonitor.checks.timing.helpers.own_time import OwnTime
from pymonitor.checks.timing.helpers.store import StoreClient
from pymonitor.diagnosis.finding import found
from pymonitor.diagnosis.registry import Check
from pymonitor.distributed.collectives import world_size
from pymonitor.guard.monitor import Monitor
from pymonitor.records import Finding, describe_ranks

CHECK = Check(
    code="slow_rank",
    reads=("timing",),
    headline="one rank keeps the others waiting",
    advice="Even out the ranks' work, or look at the slow rank's machine",
    role="symptom",
    precedence=325,
    once_per=("ranks", "cause"),
    adds_after_resume=True,
)

# The first steps set things up. With the window and half a block, the first answer is at step 46.
_WARM_UP, _WINDOW, _BLOCK = 2, 40, 8
# A rank must be slower on so many steps of the window. An equal one is, in one window of 10^7.
_SLOWER_STEPS = 36
# By at least this share of a usual rank's own time, which leaves room under 30% for noise,
_SLOWER_SHARE = 0.2
# and by enough to matter: this share of the whole step, and more than our own threads can take.
_STEP_SHARE, _LEAST_SECONDS = 0.05, 1e-3
# Workers deliver in bursts, so a loader is also slow if each block waits so many times as long.
_BURST_FACTOR = 2
# So many ranks post once a block. More post less often, so that the store's load stays the same.
_RANKS_A_BLOCK = 16
_SECONDS_A_READING = 0.1

# The columns of a step's row, in seconds but for the first.
_COUNT, _WHOLE, _OWN, _BEFORE_FORWARD, _LOADER = _COLUMNS = range(5)

_Times = np.ndarray[Any, np.dtype[np.float64]]


class Watch:
    def __init__(self, monitor: Monitor) -> None:
        # Not its guard, or the store's thread could be the one to free the model.
        self._monitor = monitor
        self._reports = monitor.plug_in("diagnosis").live
        self._client: StoreClient | None = None
        self._clock: OwnTime | None = None
        self._standing: Finding | None = None
        self._notes: list[Finding] = []
        self._rows: deque[tuple[float, ...]] = deque(maxlen=_WINDOW + _BLOCK)
        self._members: list[int] = []
        self._count, self._stride, self._offset = 0, _BLOCK, 0
        self._ended_at = self._read_at = 0.0

    def before_step(self) -> None:
        if self._clock:
            self._clock.pause()

    def after_step(self, step: StepInputs) -> None:
        if self._monitor.guard.ranks.group is None:
            if self._client:
                self.drop()
            return
        if not (client := self._client or self._begin()):
            return
        self._count += 1
        self._offset, now, tracked = step.number - self._count, time.monotonic(), step.facts.tracked
        own = self._clock.end_step() if self._clock else (math.nan, math.nan)
        whole, self._ended_at = now - self._ended_at, now
        self._rows.append((self._count, whole, *own, tracked.wait if tracked else math.nan))
        if self._clock and self._count % _BLOCK == 1:
            self._clock.hook(self._monitor.guard.model.module)
        if (age := self._count - _WARM_UP - _WINDOW) < 0 or not client.is_free:
            return
        if age % self._stride == 0:
            client.submit(functools.partial(client.post, np.array(self._rows).tobytes()))
        elif age % self._stride == self._stride // 2 and now > self._read_at + _SECONDS_A_READING:
            self._read_at = now
            self._read_soon(client)

    def close(self, waits: bool = True) -> None:
        client, clock, self._client, self._clock = self._client, self._clock, None, None
        if clock:
            clock.remove_hooks()
        if client:
            if self._count >= _WARM_UP + _WINDOW:
                self._read_soon(client)
            client.close(waits)

    def drop(self) -> None:
        self.close(waits=False)

    def _begin(self) -> StoreClient | None:
        guard = self._monitor.guard
        if world_size() == 1 or not isinstance(guard.ranks.group, dist.ProcessGroup):
            return None  # Horovod has no store
        self._members = dist.get_process_group_ranks(guard.ranks.group)
        self._stride = _BLOCK * math.ceil(len(self._members) / _RANKS_A_BLOCK)
        self._count = 0
        self._rows.clear()
        optimizer = zlib.crc32(
            repr((self._monitor.settings.name, guard.model.parameters.names)).encode()
        )
        self._client = client = StoreClient(f"slow_rank/{optimizer}")
        client.submit(functools.partial(client.post, b"0"))
        self._clock = OwnTime() if devices.is_host(guard.model.parameters.device) else None
        return client

    def _read_soon(self, client: StoreClient) -> None:
        if client.rank == self._members[0]:
            client.submit(lambda: self._judge(client.read(self._members)))

    def _judge(self, posts: list[bytes]) -> None:
        if (times := _common_window(posts)) is None:
            return
        step, old = int(times[0, 0, _COUNT]) + self._offset, self._standing
        new = judge(times, self._members, step)
        if new and not (old and _is_same(old, new)):
            for earlier in [*filter(None, [old]), *self._notes]:
                self._reports.withdraw(earlier)
            self._reports.report(new)
            self._standing, self._notes = new, []
        elif old and not new and _has_caught_up(times, self._members, old):
            message = f"{old.message} By step {step} it had caught up."
            self._standing, self._notes = None, [replace(old, severity="info", message=message)]
            self._reports.withdraw(old)
            self._reports.report(self._notes[0])


def judge(times: _Times, members: list[int], step: int) -> Finding | None:
    """`times` is by rank, step and column."""
    whole = float(np.median(_by_block(times[:, :, _WHOLE])))
    for column in (_OWN, _LOADER):
        excess, usual, least = _compare(times, column)
        is_slow = (np.median(excess, 1) >= least) & ((excess > least / 4).sum(1) >= _SLOWER_STEPS)
        if column == _LOADER:
            blocks = _by_block(times[:, :, column])
            is_slow |= blocks.min(1) >= _BURST_FACTOR * blocks[usual].max() + least
        if not is_slow.any():
            continue
        worst = int(np.where(is_slow, excess.mean(1), -np.inf).argmax())
        gaps = times[worst] - times[usual]
        lost = (gaps.mean(0) if column == _LOADER else np.median(gaps, 0))[column]
        is_followed = not np.isnan(gaps[:, _LOADER]).any()
        for_data = gaps[:, _LOADER if is_followed else _BEFORE_FORWARD]
        is_data = (for_data >= lost / 2).sum() > (for_data < lost / 2).sum()  # NaN is neither
        cause = "data" if column == _LOADER or is_data else "compute"
        ranks = [members[index] for index in np.flatnonzero(is_slow)]
        message = (
            f"The others wait for {describe_ranks(ranks)}. Rank {members[worst]} takes "
            f"{1000 * lost:.3g} ms longer than rank {members[usual]} over a step of "
            f"{1000 * whole:.3g} ms. {_explain(cause, is_followed)}"
        )
        figures = {"seconds": float(lost), "step_seconds": whole}
        return found("slow_rank", "warning", step, message, ranks=ranks, cause=cause, **figures)
    return None


def _explain(cause: str, is_followed: bool) -> str:
    if cause == "compute":
        return (
            "The time goes into computing. See whether it has larger batches, work that the "
            "others do not do, or a slower machine."
        )
    where = "into waiting for data" if is_followed else "before the forward pass, as for data"
    return f"The time goes {where}. Look at its loader, its share of the data and its disk."


def _compare(times: _Times, column: int) -> tuple[_Times, int, float]:
    """Each rank's excess over a usual one, which that is, and the least excess that counts."""
    values, whole = times[:, :, column], float(np.median(times[:, :, _WHOLE]))
    usual = int(np.argsort(np.median(_by_block(values), 1))[(len(values) - 1) // 2])
    excess = np.nan_to_num(values - values[usual])
    # A rank's own time is not known on a device. It is then all that the slowest leaves of a step.
    own = float(np.median(times[usual, :, _OWN]))
    own = min(whole - np.median(excess, 1).max(), math.inf if np.isnan(own) else own)
    return excess, usual, max(_SLOWER_SHARE * own, _STEP_SHARE * whole, _LEAST_SECONDS)


def _by_block(values: _Times) -> _Times:
    means: _Times = values.reshape(len(values), -1, _BLOCK).mean(2)
    return means


def _has_caught_up(times: _Times, members: list[int], finding: Finding) -> bool:
    """Half the excess would still do, so that a rank near the limit does not come and go."""
    rows = [members.index(rank) for rank in finding.evidence["ranks"]]
    compared = (_compare(times, column) for column in (_OWN, _LOADER))
    return all(excess[rows].mean(1).max() < least / 2 for excess, _, least in compared)


def _is_same(old: Finding, new: Finding) -> bool:
    return all(old.evidence[key] == new.evidence[key] for key in CHECK.once_per)


def _common_window(posts: list[bytes]) -> _Times | None:
    """`None` until every rank has posted it."""
    if min(map(len, posts)) < _WINDOW * len(_COLUMNS) * 8:
        return None
    tables = [np.frombuffer(post).reshape(-1, len(_COLUMNS)) for post in posts]
    last = min(table[-1, _COUNT] for table in tables)
    windows = [table[table[:, _COUNT] <= last][-_WINDOW:] for table in tables]
    return np.stack(windows) if min(map(len, windows)) == _WINDOW else None

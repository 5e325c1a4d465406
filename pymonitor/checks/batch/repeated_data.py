"""A loader gives the same order in each epoch, or its workers yield the same samples.

These are two checkers that share nothing but the code. A third, for ranks that all get the same
input, needs no loader: it is in curve/repeated_data.py, with the declaration.

Workers that add the same noise to different samples are missed, unless the noise is an array of its
own in the batch.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pymonitor.capture.batches import Batch
from pymonitor.capture.fingerprint import Fingerprint
from pymonitor.capture.order import OPENING, Order
from pymonitor.checks.batch.helpers.base import BatchChecker
from pymonitor.diagnosis.finding import found
from pymonitor.records import Finding

_MAX_DATASETS = 16  # a program may make a new one for each epoch

# For epochs. Twelve samples have 479 million orders.
_MIN_SAMPLES = 12
# The order within an epoch's only batch does not matter.
_MIN_BATCHES = 2
# Where whole batches or blocks may be what is shuffled. Eight have 40,320 orders.
_MIN_BLOCKS = 8
# An order that goes down or up fewer times is a count that starts over, and no shuffle.
_MIN_TURNS = 3
# A pass that was cut short may have been a warm-up, before the first epoch began again.
_REPEATS_OF_WHOLE_PASSES, _REPEATS_OF_CUT_PASSES = 1, 2

# For workers. With fewer, a small data set that is sampled with replacement could agree by chance.
_MIN_COPIES, _MIN_ODDS = 4, 4096
# Whoever overfits one batch gives it again and again, so this share of the rounds must differ.
_MIN_SHARE_OF_NEW_ROUNDS = 3 / 4
# Duplicates in the data, and sampling with replacement, also recur within a worker. So for each
# worker, this many rows must have come from another too, and this many times more than from itself.
_MIN_SHARED_ROWS, _MIN_SHARED_PER_REPEATED = 20, 10
_MAX_ROWS = 20_000  # that are remembered

_SHARD = (
    "Each worker runs the whole of __iter__, so give each its own part, by the id and num_workers "
    "of torch.utils.data.get_worker_info()."
)
_SEED = (
    "A random generator that is made before the workers start, or seeded with a constant, gives "
    "them all the same numbers. Seed it in each worker, from "
    "torch.utils.data.get_worker_info().seed."
)


def checkers() -> list[BatchChecker]:
    return [RepeatingWorkers(), RepeatingEpochs()]


def _latest_passes(batches: list[Batch]) -> dict[int, Order]:
    """Over each data set. An earlier one may have been a look or a validation."""
    return {batch.order.dataset_number: batch.order for batch in batches if batch.order}


def _forget_oldest(by_dataset: dict[int, Any]) -> None:
    if len(by_dataset) > _MAX_DATASETS:
        del by_dataset[next(iter(by_dataset))]


@dataclass
class _EpochPass:
    """A pass that steps were made on."""

    order: Order
    epoch: int
    first_step: int
    earlier: Order | None = None  # until it has been compared
    repeats: int = 0  # the epochs in a row, up to this one, that repeated the one before


class RepeatingEpochs(BatchChecker):
    """Whether a shuffling loader began two epochs in the same way, beyond what chance would do."""

    def __init__(self) -> None:
        self._passes: dict[int, _EpochPass] = {}
        self._finding: Finding | None = None

    def on_step(self, step: int, epoch: int, batches: list[Batch]) -> None:
        for dataset, order in _latest_passes(batches).items():
            current = self._passes.get(dataset)
            if current is None or current.order is not order:
                current = self._begin(_EpochPass(order, epoch, step))
            if current.earlier and not self._finding:
                self._compare(current, current.earlier)

    def findings(self, can_reread: bool) -> Iterator[Finding]:
        if self._finding:
            yield self._finding

    def _begin(self, current: _EpochPass) -> _EpochPass:
        last = self._passes.pop(current.order.dataset_number, None)
        # A resumed or restarted run, and a loader that is cycled in an epoch, rightly repeat.
        if last and current.epoch > last.epoch:
            current.earlier = last.order
            current.repeats = last.repeats if last.earlier is None else 0
        self._passes[current.order.dataset_number] = current
        _forget_oldest(self._passes)
        return current

    def _compare(self, current: _EpochPass, earlier: Order) -> None:
        if (is_same := _begin_alike(earlier, current.order)) is None:
            return
        current.earlier, current.repeats = None, current.repeats + 1 if is_same else 0
        needed = _REPEATS_OF_WHOLE_PASSES if earlier.is_complete else _REPEATS_OF_CUT_PASSES
        if current.repeats >= needed:
            self._finding = _describe_epochs(earlier, current)


def _begin_alike(earlier: Order, later: Order) -> bool | None:
    """`None` if too little has been seen to say."""
    first, second = earlier.shuffler, later.shuffler
    # One that is told the epoch, and does not say that it shuffles, may want it for another end.
    if not (first and second and (second.says_so or first.epoch == second.epoch)):
        return False
    pairs = list(zip(_opening(earlier), _opening(later), strict=False))
    if any(before != now or not now for before, now in pairs):
        return False
    batches = [tuple(now) for _, now in pairs]
    samples = list(itertools.chain.from_iterable(batches))
    is_enough = len(set(batches)) >= (_MIN_BATCHES if second.moves_samples else _MIN_BLOCKS)
    if is_enough and len(set(samples)) >= _MIN_SAMPLES and (later.is_stream or _is_mixed(samples)):
        return True
    return False if len(pairs) >= OPENING else None


def _opening(order: Order) -> list[Sequence[Hashable]]:
    if order.is_stream:
        return [fingerprint.rows for fingerprint in order.fingerprints[:OPENING]]
    return list(order.draws[:OPENING])


def _is_mixed(indices: list[Hashable]) -> bool:
    """Whatever its name, a sampler that counts up or down does not shuffle."""
    numbers = [index for index in indices if isinstance(index, int)]
    falls = [before > after for before, after in itertools.pairwise(numbers)]
    return len(numbers) < len(indices) or min(falls.count(True), falls.count(False)) >= _MIN_TURNS


def _describe_epochs(earlier: Order, current: _EpochPass) -> Finding:
    later, shuffler = current.order, current.order.shuffler
    assert earlier.shuffler
    assert shuffler
    owner = "dataset" if later.is_stream else "sampler"
    if shuffler.has_set_epoch and shuffler.epoch == earlier.shuffler.epoch:
        advice = f"Call the {owner}'s set_epoch(epoch) before each epoch."
    elif later.is_stream and later.has_persistent_workers:
        advice = (
            "Persistent workers keep their own copy of the data set, which set_epoch does not "
            "reach. Pass persistent_workers=False, or let the seed change inside __iter__."
        )
    else:
        advice = (
            "Its random numbers start from the same seed each epoch. Seed once, before the first "
            "epoch, or add the epoch's number to the seed."
        )
    return found(
        "repeated_data",
        "warning",
        current.first_step,
        f"The loader's {shuffler.name} is meant to shuffle, but epoch {current.epoch} began with "
        f"the same batches, in the same order, as the epoch before it. {advice}",
        origin="epochs",
        epoch=current.epoch,
        shuffler=shuffler.name,
    )


class RepeatingWorkers(BatchChecker):
    def __init__(self) -> None:
        self._passes: dict[int, _WorkerComparison] = {}
        self._finding: Finding | None = None

    def on_step(self, step: int, epoch: int, batches: list[Batch]) -> None:
        for dataset, order in _latest_passes(batches).items():
            current = self._passes.get(dataset)
            if current is None or current.order is not order:
                if last := self._passes.pop(dataset, None):
                    self._finding = self._finding or last.at_end()
                current = self._passes[dataset] = _WorkerComparison(order, step)
                _forget_oldest(self._passes)
            self._finding = self._finding or current.update()

    def findings(self, can_reread: bool) -> Iterator[Finding]:
        # A stream's end is known only after its last step.
        for comparison in self._passes.values():
            self._finding = self._finding or comparison.at_end()
        if self._finding:
            yield self._finding


class _WorkerComparison:
    """Whether the workers of one pass yield the same samples. They take turns, a batch each."""

    def __init__(self, order: Order, first_step: int) -> None:
        self.order, self._first_step = order, first_step
        self._batches_seen = 0
        self._workers_by_row: dict[int, int] = {}  # a bit for each
        self._shared = self._repeated = 0  # rows that had come from another worker, or this one

    def update(self) -> Finding | None:
        order, seen = self.order, self._batches_seen
        if order.workers < 2 or len(order.fingerprints) == seen:
            return None
        fingerprints = order.fingerprints[:]
        self._batches_seen = len(fingerprints)
        opening = order.opening_batches
        if seen < opening and (finding := self._compare_turns(fingerprints[:opening])):
            return finding
        for turn in range(seen, len(fingerprints)) if order.is_stream else ():
            self._count_rows(fingerprints[turn].rows, 1 << turn % order.workers)
        return self._compare_rows() if order.has_length else None

    def at_end(self) -> Finding | None:
        """In an endless stream, each worker may rightly go through all the samples in its way."""
        return self._compare_rows() if self.order.is_complete else None

    def _compare_turns(self, fingerprints: list[Fingerprint]) -> Finding | None:
        order = self.order
        # A sampler may repeat indices on purpose.
        if len(fingerprints) < 2 or not (order.is_stream or order.draws[0] != order.draws[1]):
            return None
        # Neighbouring samples of a data set may be alike, but not those that were shuffled.
        is_shuffled = not order.is_stream and order.shuffler is not None
        is_in_runs = all(len(set(fingerprint.rows)) < 2 for fingerprint in fingerprints)
        if is_in_runs and not (order.is_stream or is_shuffled):
            return None
        advice = f"{_SHARD} Or else it draws at random. {_SEED}" if order.is_stream else _SEED
        alike = fingerprints[: self._count_alike([each.whole for each in fingerprints])]
        samples = {row for fingerprint in alike for row in fingerprint.rows}
        if len(samples) ** (len(alike) - len(alike[:: order.workers])) >= _MIN_ODDS:
            return self._describe("the same batches as one another", advice)
        for name, array in fingerprints[0].rich_arrays.items():
            is_telling = is_shuffled or array.is_most_of_batch
            if is_telling and self._count_alike([f.rich_arrays.get(name) for f in fingerprints]):
                return self._describe(f"the same values as one another in {name}", advice)
        return None

    def _count_alike(self, values: Sequence[Hashable]) -> int:
        """For how many batches each worker gave what the first had, if that shows anything."""
        workers = self.order.workers
        differs = (v is None or v != values[turn - turn % workers] for turn, v in enumerate(values))
        count = next(itertools.compress(itertools.count(), differs), len(values))
        firsts = values[:count:workers]
        do_rounds_vary = len(set(firsts)) >= max(2, _MIN_SHARE_OF_NEW_ROUNDS * len(firsts))
        return count if do_rounds_vary and count - len(firsts) >= _MIN_COPIES else 0

    def _count_rows(self, rows: list[int], worker: int) -> None:
        for row in rows if len(self._workers_by_row) < _MAX_ROWS else ():
            earlier = self._workers_by_row.get(row, 0)
            self._repeated += bool(earlier & worker)
            self._shared += bool(earlier) and not earlier & worker
            self._workers_by_row[row] = earlier | worker

    def _compare_rows(self) -> Finding | None:
        workers = self.order.workers
        if (
            self._shared <= _MIN_SHARED_ROWS * workers
            or self._shared < _MIN_SHARED_PER_REPEATED * workers * self._repeated
        ):
            return None
        return self._describe("the same samples, each in an order of its own", _SHARD)

    def _describe(self, what: str, advice: str) -> Finding:
        order = self.order
        return found(
            "repeated_data",
            "warning",
            self._first_step,
            f"The {order.workers} workers of the loader's {order.dataset} yield {what}. {advice}",
            origin="workers",
            workers=order.workers,
            dataset=order.dataset,
        )

"""Whether the workers of one pass yield the same samples. They take turns, a batch each."""

import itertools
from collections.abc import Hashable, Sequence

from pymonitor.capture.fingerprint import Fingerprint
from pymonitor.capture.order import OPENING, Order
from pymonitor.diagnosis.finding import found
from pymonitor.records import Finding

# With fewer, a small data set that is sampled with replacement could agree by chance.
_MIN_COPIES, _MIN_ODDS = 4, 4096
_MAX_ROWS = 20_000

_SHARD = (
    "Each worker runs the whole of __iter__, so give each its own part, by the id and num_workers "
    "of torch.utils.data.get_worker_info()."
)
_SEED = (
    "A random generator that is made before the workers start, or seeded with a constant, gives "
    "them all the same numbers. Seed it in each worker, from "
    "torch.utils.data.get_worker_info().seed."
)


class WorkerComparison:
    def __init__(self, order: Order, step: int) -> None:
        self._order, self._step = order, step
        self._batches_seen = 0
        self._workers_by_row: dict[int, int] = {}  # a bit for each
        self._across = self._within = 0  # rows that had come from another worker, or this one

    def update(self) -> Finding | None:
        order, seen = self._order, self._batches_seen
        if order.workers < 2 or len(order.fingerprints) == seen:
            return None
        fingerprints = order.fingerprints[:]
        self._batches_seen = len(fingerprints)
        opening = OPENING + 3 * order.workers
        if seen < opening and (finding := self._compare_turns(fingerprints[:opening])):
            return finding
        for turn in range(seen, len(fingerprints)) if order.is_stream else ():
            self._count_rows(fingerprints[turn].rows, 1 << turn % order.workers)
        return self._compare_rows() if order.has_length else None

    def at_end(self) -> Finding | None:
        """In an endless stream, each worker may rightly go through all the samples in its way."""
        return self._compare_rows() if self._order.is_complete else None

    def _compare_turns(self, fingerprints: list[Fingerprint]) -> Finding | None:
        order = self._order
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
        workers = self._order.workers
        differs = (v is None or v != values[turn - turn % workers] for turn, v in enumerate(values))
        count = next(itertools.compress(itertools.count(), differs), len(values))
        firsts = values[:count:workers]
        # Whoever overfits one batch gives it again and again.
        do_rounds_vary = len(set(firsts)) >= max(2, len(firsts) * 3 / 4)
        return count if do_rounds_vary and count - len(firsts) >= _MIN_COPIES else 0

    def _count_rows(self, rows: list[int], worker: int) -> None:
        for row in rows if len(self._workers_by_row) < _MAX_ROWS else ():
            earlier = self._workers_by_row.get(row, 0)
            self._within += bool(earlier & worker)
            self._across += bool(earlier) and not earlier & worker
            self._workers_by_row[row] = earlier | worker

    def _compare_rows(self) -> Finding | None:
        """Duplicates in the data, and sampling with replacement, also recur within a worker."""
        workers = self._order.workers
        if self._across <= 20 * workers or 10 * workers * self._within > self._across:
            return None
        return self._describe("the same samples, each in an order of its own", _SHARD)

    def _describe(self, what: str, advice: str) -> Finding:
        order = self._order
        return found(
            "repeated_data",
            "warning",
            self._step,
            f"The {order.workers} workers of the loader's {order.dataset} yield {what}. {advice}",
            origin="workers",
            workers=order.workers,
            dataset=order.dataset,
        )

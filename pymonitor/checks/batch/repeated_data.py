"""A loader's workers yield the same samples, or its shuffling gives the same order each epoch."""

from dataclasses import dataclass

from pymonitor.capture.batches import Batch
from pymonitor.capture.order import Order
from pymonitor.checks.batch import same_order
from pymonitor.checks.batch.same_workers import WorkerComparison
from pymonitor.records import Finding

_MAX_DATASETS = 16


@dataclass
class _Epoch:
    """A pass that steps were made on."""

    order: Order
    number: int
    first_step: int
    workers: WorkerComparison
    earlier: Order | None = None  # until it has been compared
    repeats: int = 0  # the epochs in a row, up to this one, that repeated the one before


class RepeatedData:
    def __init__(self) -> None:
        self._epochs: dict[int, _Epoch] = {}  # the latest over each data set
        self._of_workers: Finding | None = None
        self._of_epochs: Finding | None = None

    def look(self, step: int, epoch_number: int, batches: list[Batch]) -> None:
        # Only a data set's latest pass, since an earlier one may have been a look or a validation.
        orders = {batch.order.dataset_number: batch.order for batch in batches if batch.order}
        for order in orders.values():
            epoch = self._epochs.get(order.dataset_number)
            if epoch is None or epoch.order is not order:
                epoch = self._begin(order, epoch_number, step)
            self._of_workers = self._of_workers or epoch.workers.update()
            if epoch.earlier and not self._of_epochs:
                self._compare(epoch, epoch.earlier)

    def findings(self) -> list[Finding]:
        # A stream's end is known only after its last step.
        for epoch in self._epochs.values():
            self._of_workers = self._of_workers or epoch.workers.at_end()
        return [finding for finding in (self._of_workers, self._of_epochs) if finding]

    def _begin(self, order: Order, number: int, step: int) -> _Epoch:
        epoch = _Epoch(order, number, step, WorkerComparison(order, step))
        if last := self._epochs.pop(order.dataset_number, None):
            self._of_workers = self._of_workers or last.workers.at_end()
            # A resumed or restarted run, and a loader that is cycled in an epoch, rightly repeat.
            if number > last.number:
                epoch.earlier, epoch.repeats = last.order, last.repeats * (last.earlier is None)
        self._epochs[order.dataset_number] = epoch
        if len(self._epochs) > _MAX_DATASETS:
            del self._epochs[next(iter(self._epochs))]
        return epoch

    def _compare(self, epoch: _Epoch, earlier: Order) -> None:
        if (is_same := same_order.compare(earlier, epoch.order)) is None:
            return
        epoch.earlier, epoch.repeats = None, epoch.repeats + 1 if is_same else 0
        # A pass that was cut short may have been a warm-up, before the first epoch began again.
        if epoch.repeats >= (1 if earlier.is_complete else 2):
            self._of_epochs = same_order.describe(
                earlier, epoch.order, epoch.number, epoch.first_step
            )

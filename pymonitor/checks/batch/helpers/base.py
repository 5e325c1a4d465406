"""What a check of the batches is told. Its file has a function `checkers()` that lists these."""

from collections.abc import Iterator

from pymonitor.capture.batches import Batch
from pymonitor.checks.batch.helpers.arrays import BatchArray
from pymonitor.checks.batch.helpers.empty_sequences import Emptiness
from pymonitor.checks.batch.helpers.faults import BadStep, Rereading
from pymonitor.records import Finding


class BatchChecker:
    """It overrides the methods that it needs. They are called under the diagnosis's lock."""

    def on_step(self, step: int, epoch: int, batches: list[Batch]) -> None:
        """Any step. Only a bad or an early one has copies of its batches."""

    def on_early_batch(self, step: int, arrays: list[BatchArray]) -> None:
        """A batch of one of the first few steps."""

    def on_good_step(self, batches: list[Batch], harmless: set[Emptiness]) -> None:
        """`harmless` has the kinds of empty row that no good step had before this one."""

    def on_bad_step(self, bad: BadStep) -> None:
        """A step that its batch may have spoiled."""

    def on_refetch(self, bad: BadStep) -> None:
        """A bad step once more, with batches that were fetched anew because they were gone."""

    def on_reread(self, rereading: Rereading) -> None:
        """A second reading has shown where a fault came from."""

    def findings(self, can_reread: bool) -> Iterator[Finding]:
        """All so far. `can_reread` says whether `findings(reread=True)` could tell more."""
        raise NotImplementedError

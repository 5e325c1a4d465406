"""A sample came non-finite from a loader's worker, but is fine when it is read again."""

from collections.abc import Iterator

from pymonitor.checks.batch.helpers.base import BatchChecker
from pymonitor.checks.batch.helpers.faults import Rereading
from pymonitor.checks.batch.helpers.samples import Sample
from pymonitor.diagnosis.finding import counted, found
from pymonitor.diagnosis.registry import Check
from pymonitor.records import Finding

CHECK = Check(
    code="flaky_loader",
    reads=("batch",),
    headline="the loader corrupts sound samples",
    advice="Check the loader's workers",
    role="cause",
    precedence=120,
)


def checkers() -> list[BatchChecker]:
    return [FlakyLoader()]


class FlakyLoader(BatchChecker):
    def __init__(self) -> None:
        self._steps: dict[Sample, int] = {}

    def on_reread(self, rereading: Rereading) -> None:
        if rereading.cause == "worker":
            self._steps.update(dict.fromkeys(rereading.samples, rereading.fault.step))

    def findings(self, can_reread: bool) -> Iterator[Finding]:
        if not (samples := list(self._steps)):
            return
        yield found(
            CHECK.code,
            "warning",
            min(self._steps.values()),
            f"{counted(len(samples), 'sample')} came non-finite from a worker but read back fine "
            f"here, such as index {samples[0].index} of the loader's {samples[0].dataset}. Suspect "
            "a file handle (HDF5, LMDB) that was opened before the workers were forked: open it in "
            "each worker. A random augmentation can do the same. Other reads may be wrong without "
            "being NaN.",
            indices=[sample.index for sample in samples],
        )

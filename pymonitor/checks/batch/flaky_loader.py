"""A sample came non-finite from a worker, but is fine when it is read again."""

from pymonitor.checks.batch.samples import Sample
from pymonitor.diagnosis.finding import counted, found
from pymonitor.records import Finding


def describe(flaky: dict[Sample, int]) -> Finding:
    """`flaky` has the step of each sample."""
    first = next(iter(flaky))
    return found(
        "flaky_loader",
        "warning",
        min(flaky.values()),
        f"{counted(len(flaky), 'sample')} came non-finite from a worker but read back fine here, "
        f"such as index {first.key[1]} of the loader's {first.dataset}. Suspect a file handle "
        "(HDF5, LMDB) that was opened before the workers were forked: open it in each worker. A "
        "random augmentation can do the same. Other reads may be wrong without being NaN.",
        indices=[sample.key[1] for sample in flaky],
    )

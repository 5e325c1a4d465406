import numpy as np
import pytest

from tests.checks.curve.curves import (
    guarded,
)
from tests.support import only


def compared(drifts):
    rows = np.zeros(len(drifts))
    return guarded(rows + 1, drift=drifts, drifted=4 * (np.array(drifts) > 0), compared=rows + 4)


@pytest.mark.parametrize(
    ("drifts", "step", "words"),
    [([1, 1, 1], 0, "before the first update"), ([0, 0, 0.1], 2, "agreed at step 1")],
)
def test_drift_is_dated(drifts, step, words):
    finding = only(compared(drifts), "replica_drift")
    assert finding.step == step
    assert words in finding.message


def test_ranks_that_come_together_again_have_not_drifted():
    assert compared([0, 0.1, 0, 0.1]) == []

"""Which finite values are extreme enough to be blamed for a spike."""

import numpy as np
import pytest

from pymonitor.checks.batch.helpers.arrays import BatchArray
from pymonitor.checks.batch.helpers.usual_values import UsualValues


def ones_and(last, dtype):
    values = np.array([[1]] * 9 + [[last]], dtype)
    return BatchArray("batch", dtype, values.shape, values)


@pytest.mark.parametrize(
    ("dtype", "largest_when_good", "sound", "corrupt"),
    [("float32", 1, 25, 35), ("int64", 1, 255, 5000), ("float32", 100, 150, 250)],
    ids=["floats", "a mark among integers", "a heavy tail"],
)
def test_limit_between_sound_and_corrupt(dtype, largest_when_good, sound, corrupt):
    usual = UsualValues()
    usual.learn(ones_and(largest_when_good, dtype))
    assert usual.find_corrupt(ones_and(sound, dtype), made_nonfinite=False) == {}
    assert usual.find_corrupt(ones_and(corrupt, dtype), made_nonfinite=False) == {9: corrupt}

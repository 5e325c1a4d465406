import math

import numpy as np
import pytest

from tests.checks.curve.curves import (
    findings_for,
)
from tests.support import codes


@pytest.mark.parametrize(
    ("inputs", "is_repeated"),
    [
        ([1, 2, 3, 4, 5, 6], True),
        ([1, 2, 1, 2, 1, 2], False),
        ([1, 2, 3, math.nan, 4, 5, 6], False),
    ],
    ids=["samples", "two fixed inputs", "not in a row"],
)
def test_ranks_repeat_each_other_only_on_a_run_of_changing_inputs(inputs, is_repeated):
    findings = findings_for(np.ones(len(inputs)), shared_input=inputs)
    assert ("repeated_data" in codes(findings)) == is_repeated

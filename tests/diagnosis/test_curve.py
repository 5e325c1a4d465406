import math

import pytest
from numpy.testing import assert_array_equal

from pymonitor.diagnosis.curve import Curve

NAN = math.nan


@pytest.mark.parametrize("odd_field", [{}, {"tokens": 5}])
def test_rows_with_different_fields_keep_their_own_values(odd_field):
    """With the odd field, even the shortest row has one that the others lack."""
    common = {"action": "apply", "reason": None}
    rows = [
        {"step": 0, **common, "loss": "NaN", "lr": [0.1, None], "memory": 7, "layer": "bn"},
        {"step": 1, **common, "loss": None, "lr": [None], **odd_field},
        {"lr": [0.2, 0.4], "loss": 3, "step": 2, "action": "skip", "reason": None, "grad_norm": 2},
    ]
    curve = Curve.of_steps(rows)
    for name, values in {
        "loss": [NAN, NAN, 3],
        "has_loss": [1, 0, 1],
        "has_grad_norm": [0, 0, 1],
        "lr": [0.1, NAN, 0.4],
        "memory": [7, NAN, NAN],
        "tokens": [NAN, odd_field.get("tokens", NAN), NAN],
        "action": [0, 0, 2],
    }.items():
        assert_array_equal(curve[name], values)
    assert curve.details == {0: {"layer": "bn"}}
    assert_array_equal(Curve.of_steps(rows[::2])["lr"], [0.1, 0.4])

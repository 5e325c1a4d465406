import math

import numpy as np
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


def curve_of(*figures):
    return Curve.of_steps(
        [{"step": step, **({"weight_norms": norms} if norms else {})} for step, norms in figures]
    )


def test_map_has_every_parameter_and_nan_where_one_is_missing():
    curve = curve_of((0, {"a": 1}), (1, None), (2, {"b": "Infinity", "a": 2}))
    steps, names, values = curve.by_layer("weight_norms")
    assert (steps, names) == ([0, 2], ["a", "b"])
    np.testing.assert_array_equal(values, [[1, 2], [np.nan, np.inf]])
    assert curve.by_layer("update_ratios").values.shape == (0, 0)


def test_thinned_map_keeps_its_ends():
    curve = curve_of(*((step, {"a": step}) for step in range(9)))
    assert curve.by_layer("weight_norms", at_most=3).steps == [0, 4, 8]

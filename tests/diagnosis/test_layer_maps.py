"""Per-parameter figures, as a curve holds them."""

import numpy as np

from pymonitor.diagnosis.curve import Curve


def curve_of(*figures):
    return Curve.of_steps(
        [
            {"step": step, "time": 1.0 + time, **({"weight_norms": norms} if norms else {})}
            for time, (step, norms) in enumerate(figures)
        ]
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


def test_figures_of_an_abandoned_attempt_are_left_out():
    curve = curve_of((0, {"a": 1}), (1, {"a": 9}), (1, None))
    assert curve.take(np.array([0, 2])).by_layer("weight_norms").steps == [0]

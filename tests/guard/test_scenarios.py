"""A few of the benchmark's runs, on one seed."""

import math

import pytest

from benchmarks.guards import peers, scenarios
from benchmarks.guards.training import train


@pytest.mark.parametrize(
    ("scenario", "limit"),
    [
        (scenarios.nan_pixel, 4),
        (scenarios.huge_pixel, 4),
        (scenarios.raw_pixels_relu, 4),
        (scenarios.huge_target, 1),
        (scenarios.corrupt_first_batch, 1),
    ],
)
def test_faulty_run_is_saved(scenario, limit):
    unguarded = train(scenario, peers.unguarded, seed=0).metric
    assert math.isnan(unguarded) or unguarded > 20 * limit
    outcome = train(scenario, peers.pymonitor, seed=0)
    assert outcome.metric < limit
    assert outcome.clean_steps_skipped == 0


@pytest.mark.parametrize("scenario", [scenarios.linear, scenarios.new_source, scenarios.rare_task])
def test_healthy_run_is_no_worse(scenario):
    outcome = train(scenario, peers.pymonitor, seed=0)
    assert outcome.metric < 1.05 * train(scenario, peers.unguarded, seed=0).metric
    assert outcome.clean_steps_skipped == 0

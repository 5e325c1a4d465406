"""A few of the benchmark's runs, on one seed, and the benchmark's own bookkeeping."""

import math

import pytest

from benchmarks.guards import catalogue, ours, peers, targets
from benchmarks.guards.faulty import (
    bursts,
    large_steps,
    likelihoods,
    nonfinite,
    recurring,
    single_batches,
)
from benchmarks.guards.harness import Outcome, train
from benchmarks.guards.healthy import data_changes, everyday, rare_events
from benchmarks.guards.results import Results


@pytest.mark.parametrize(
    ("scenario", "limit"),
    [
        (nonfinite.nan_pixel, 4),
        (single_batches.huge_pixel, 4),
        (large_steps.raw_pixels_relu, 4),
        (single_batches.huge_target, 1),
        (single_batches.corrupt_first_batch, 1),
    ],
)
def test_faulty_run_is_saved(scenario, limit):
    unguarded = train(scenario, peers.unguarded, seed=0).metric
    assert math.isnan(unguarded) or unguarded > 20 * limit
    outcome = train(scenario, ours.default_policy, seed=0)
    assert outcome.metric < limit
    assert outcome.clean_steps_skipped == 0


@pytest.mark.parametrize(
    "scenario",
    [
        bursts.fifty_in_cents,
        bursts.forty_in_kelvin,
        recurring.sentinel_targets,
        recurring.loose_amplifier,
        likelihoods.sharpening_gaussian,
    ],
)
def test_faulty_run_ends_about_as_well_as_under_clipping(scenario):
    unguarded, clipped, guarded = (
        [train(scenario, guard, seed=0)]
        for guard in (peers.unguarded, peers.PEERS["clip+skip"], ours.default_policy)
    )
    assert not targets.meets_faulty_target(unguarded, clipped)
    assert targets.meets_faulty_target(guarded, clipped)


@pytest.mark.parametrize(
    "scenario", [everyday.linear, data_changes.new_source, rare_events.rare_task]
)
def test_healthy_run_is_no_worse(scenario):
    outcome = train(scenario, ours.default_policy, seed=0)
    assert outcome.metric < 1.05 * train(scenario, peers.unguarded, seed=0).metric
    assert outcome.clean_steps_skipped == 0


def test_results_resume_and_are_replaced_only_on_request(tmp_path):
    def never_steps(model, optimizer):
        return lambda loss: "skip"

    def complete(guard, **options):
        path = tmp_path / "results.jsonl"
        Results(path, seeds=1).complete("linear", everyday.linear, "guard", guard, **options)
        return Results(path, seeds=1).of("linear", "guard")[0]

    first = complete(peers.unguarded)
    assert complete(never_steps) == first
    assert complete(never_steps, redo=True).clean_steps_skipped == first.steps == 200
    assert complete(peers.unguarded, redo=True) == first


def test_targets_go_by_the_median_and_a_lost_run_meets_none():
    def seeds(*metrics):
        return [Outcome(metric, 1, 0, 0, True, "") for metric in metrics]

    rival = seeds(1, 1, 3)
    assert targets.meets_healthy_target(seeds(1, 1.04, 9), rival)
    assert not targets.meets_healthy_target(seeds(1, 1.06, 1.06), rival)
    assert not targets.meets_healthy_target(seeds(1, math.nan, math.nan), rival)
    assert targets.meets_faulty_target(seeds(1.2, 1.2, 1.2), rival)
    assert not targets.meets_faulty_target(seeds(1.3, 1.3, 1.3), rival)
    assert not targets.meets_faulty_target(seeds(math.nan), seeds(math.nan))


def test_no_two_scenarios_share_a_name():
    scenarios = {
        scenario
        for members in catalogue.SETS.values()
        for scenario in (*members.healthy, *members.faulty, *members.faulty.values())
        if scenario
    }
    assert len({scenario.__name__ for scenario in scenarios}) == len(scenarios)

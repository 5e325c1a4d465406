"""One of the benchmark's shaping runs for each way to die that no scripted test reaches."""

import pytest

from benchmarks.guards.harness import train
from benchmarks.guards.ours import default_policy
from benchmarks.guards.peers import unguarded
from benchmarks.rewind.catalogue import DYING, HEALTHY
from benchmarks.rewind.rescue import SAVED_WITHIN, rewinding


@pytest.mark.parametrize("name", ["rate_creep"])
def test_the_rewind_saves_a_run_that_the_default_policy_loses(name):
    run = DYING["shaping"][name]
    limit = SAVED_WITHIN * train(run.twin, unguarded, seed=0).metric
    assert not train(run.train, default_policy, seed=0).metric <= limit
    assert train(run.train, rewinding, seed=0).metric <= limit


def test_names_are_unique_since_results_are_filed_by_them():
    names = [name for runs in DYING.values() for name in runs]
    names += [run.__name__ for runs in HEALTHY.values() for run in runs]
    assert len(names) == len(set(names))

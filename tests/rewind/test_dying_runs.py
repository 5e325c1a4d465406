"""One of the benchmark's shaping runs for each way to die that no scripted test reaches."""

import pytest

from benchmarks.guards.harness import train
from benchmarks.guards.peers import unguarded
from benchmarks.rewind.catalogue import DYING, HEALTHY
from benchmarks.rewind.rescue import SAVED_WITHIN
from pymonitor import MonitoredOptimizer
from tests.rewind.training import REWIND


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("rate_creep", "creep"),
        pytest.param("hot_conv_net", "dead_units", marks=pytest.mark.slow),
        pytest.param("hot_post_norm", "large_updates", marks=pytest.mark.slow),
        pytest.param("shuffled_shard", "bad_shard", marks=pytest.mark.slow),
    ],
)
def test_the_rewind_saves_the_run_and_names_the_cause(name, cause):
    run, wrappers = DYING["shaping"][name], []

    def rewinding(model, optimizer):
        wrappers.append(MonitoredOptimizer(optimizer, model, policy=REWIND))
        return lambda loss: wrappers[0].step(loss=loss)

    metric = train(run.train, rewinding, seed=0).metric
    assert metric <= SAVED_WITHIN * train(run.twin, unguarded, seed=0).metric
    rewinds = [f.evidence for f in wrappers[0].findings() if f.code == "rewind"]
    assert [evidence["cause"] for evidence in rewinds if evidence["kept"]] == [cause]


def test_names_are_unique_since_results_are_filed_by_them():
    names = [name for runs in DYING.values() for name in runs]
    names += [run.__name__ for runs in HEALTHY.values() for run in runs]
    assert len(names) == len(set(names))

"""Objects that the release pickled, which name its modules."""

import math
import pickle

import pytest

from pymonitor import Finding, StepRecord, TrainingDiverged
from tests.support import ROOT, assert_bit_identical, make_batch, only, train_step


@pytest.fixture(params=["as released", "pickled again"])
def objects(request):
    loaded = pickle.loads((ROOT / "tests/fixtures/version_1/objects.pickle").read_bytes())
    return loaded if request.param == "as released" else pickle.loads(pickle.dumps(loaded))


def test_wrapper_keeps_its_history_policy_names_and_layers(objects):
    model, optimizer = objects["wrapper"]
    assert (optimizer.summary()["applied"], optimizer.summary()["skipped"]) == (3, 1)
    train_step(model, optimizer, make_batch(0))
    assert (optimizer.last_step().step, optimizer.last_step().action) == (4, "apply")
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(TrainingDiverged, match=r"0\.weight"):
        train_step(model, optimizer, make_batch(1, math.nan))
    assert_bit_identical(dict(model.state_dict()), before)


def test_records_are_whole(objects):
    first, _, _, bad = records = objects["records"]
    assert type(first) is StepRecord
    assert (bad.step, bad.reason, bad.layer) == (3, "nonfinite_loss", "1")
    assert (bad.nonfinite["0.weight"], bad.metrics) == (24, {"accuracy": 0.5})
    assert repr([record.scalars() for record in records]) == repr(objects["scalars"])
    assert {"pymonitor/lr", "pymonitor/memory_bytes"} <= first.scalars().keys()
    with pytest.raises(TypeError, match="immutable"):
        first.grad_norms.clear()


def test_findings_errors_and_measurements_are_whole(objects):
    finding = only(objects["findings"], "nonfinite")
    assert (type(finding), finding.step, finding.evidence["origin"]) == (Finding, 3, "input")
    assert type(objects["error"]) is TrainingDiverged
    assert "step 3 was skipped" in str(objects["error"])
    stats, losses = objects["measurements"]
    losses.update(4.0)
    assert (stats.total_norm.item(), losses.summary()["loss_mean"]) == (5, 3)

import dataclasses
import json
import math
import pickle

import pytest

from tests.support import Run


def test_record_is_immutable_throughout():
    record = Run().step()
    with pytest.raises(dataclasses.FrozenInstanceError):
        record.step = 1
    for mapping in (record.grad_norms, record.nonfinite, record.metrics):
        with pytest.raises(TypeError, match="immutable"):
            mapping["x"] = 1


def test_record_pickles_and_converts_to_json():
    record = Run().step()
    assert pickle.loads(pickle.dumps(record)) == record
    assert json.loads(json.dumps(dataclasses.asdict(record)))["grad_norms"] == record.grad_norms


def test_scalars_are_flat_numbers():
    run = Run()
    run.optimizer.log({"accuracy": 0.5})
    scalars = run.step(norm=2, loss=math.inf).scalars()
    assert {type(value) for value in scalars.values()} == {float}
    assert scalars["pymonitor/grad_norm"] == pytest.approx(2)
    assert (scalars["pymonitor/loss"], scalars["pymonitor/skipped"]) == (math.inf, 1)
    assert scalars["metrics/accuracy"] == 0.5
    assert scalars["grad_norm/0.bias"] == pytest.approx(run.model[0].bias.grad.norm().item())


def test_grad_norms_add_up_to_the_whole_norm():
    record = Run().step(norm=2)
    assert math.hypot(*record.grad_norms.values()) == pytest.approx(2)

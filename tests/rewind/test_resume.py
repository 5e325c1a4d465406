"""A lowered rate and the count of rewinds outlive the process. Snapshots do not."""

import copy
import io
import pickle

import pytest
import torch

from pymonitor import Policy
from tests.rewind.training import REWIND, Training, sgd, spoil
from tests.support import assert_bit_identical


def rewound():
    run = Training(sgd).until(100)
    run.set_rate(3.0)
    return run.until(150)


def resumed_from(run, policy=REWIND):
    torch.save((run.model.state_dict(), run.optimizer.state_dict()), file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed = Training(sgd, policy)
    resumed.model.load_state_dict(weights)
    resumed.optimizer.load_state_dict(state)
    resumed.steps = run.steps
    return resumed


def test_a_resumed_run_goes_on_bit_for_bit_at_the_lowered_rate(caplog):
    run = rewound()
    resumed = resumed_from(run)
    assert "resumes a run that was rewound" in caplog.text
    assert resumed.inner.param_groups[0]["lr"] == 3.0
    assert_bit_identical(resumed.until(200).snapshot(), run.until(200).snapshot())
    assert resumed.rewinds == run.rewinds == 1


def test_a_fault_soon_after_a_resume_goes_back_to_the_checkpoint():
    resumed = resumed_from(Training(sgd).until(100)).until(105)
    spoil(resumed.model[0].weight)
    assert resumed.until(120).is_well
    assert resumed.found()[0].evidence["to_step"] == 100


def test_a_resume_without_the_setting_uses_the_schedules_own_rate_and_says_so(caplog):
    resumed = resumed_from(rewound(), Policy())
    assert "That limit applies only under" in caplog.text
    assert resumed.until(151).rate == 3.0
    assert resumed.rewinds == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_keeps_the_lowered_rate(duplicate):
    run, twin = rewound(), Training(sgd)
    twin.model, twin.optimizer = duplicate((run.model, run.optimizer))
    twin.steps = run.steps
    assert_bit_identical(twin.until(160).snapshot(), run.until(160).snapshot())

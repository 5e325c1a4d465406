import math
import pickle

import pytest
import torch

from pymonitor import Policy, TrainingDiverged
from tests.support import Run, assert_bit_identical


def test_streak_ends_the_run_and_names_its_first_cause():
    run = Run().settle(4)
    before = run.snapshot()
    run.step(poison=math.nan)
    for _ in range(98):
        run.step(loss=math.inf)
    with pytest.raises(TrainingDiverged) as caught:
        run.step(norm=math.nan)
    assert str(caught.value).startswith(
        "100 steps in a row were skipped, from step 4. First cause: 1 non-finite value in the "
        "gradient of 2.weight. The weights are finite"
    )
    assert_bit_identical(run.snapshot(), before)
    assert run.optimizer.summary()["skipped"] == 100


def test_a_good_step_ends_the_streak():
    run = Run(policy=Policy(max_consecutive_skips=3))
    actions = [run.step(norm).action for norm in [math.nan, math.nan, 1] * 3]
    assert actions == ["skip", "skip", "apply"] * 3


def test_no_limit():
    run = Run(policy=Policy(max_consecutive_skips=None))
    assert {run.step(math.nan).action for _ in range(150)} == {"skip"}


def test_raise_stops_at_the_first_with_the_weights_intact_and_can_be_caught():
    run = Run(policy=Policy(on_nonfinite="raise")).settle(2)
    before = run.snapshot()
    with pytest.raises(TrainingDiverged, match=r"step 2 was skipped.*2\.weight"):
        run.step(poison=math.inf)
    assert_bit_identical(run.snapshot(), before)
    assert run.step().action == "apply"
    with pytest.raises(TrainingDiverged, match=r"step 4 was skipped\. Cause: the loss was not"):
        run.step(loss=math.nan)


def test_message_says_when_the_weights_are_beyond_saving():
    run = Run(policy=Policy(max_consecutive_skips=1))
    with torch.no_grad():
        run.model[2].bias[0] = math.nan
    with pytest.raises(TrainingDiverged, match=r"weights themselves are not finite \(2\.bias\)"):
        run.step(math.nan)


def test_error_says_from_which_step_and_why():
    run = Run(policy=Policy(max_consecutive_skips=2)).settle(3)
    run.step(poison=math.inf)
    with pytest.raises(TrainingDiverged) as caught:
        run.step(loss=math.nan)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (error.step, error.reason) == (3, "nonfinite_grad")
    assert (TrainingDiverged("by hand").step, TrainingDiverged().reason) == (None, None)

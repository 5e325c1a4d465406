"""A limit on the rate that jumped must not freeze the groups whose rates did not."""

import pytest

from tests.rewind.training import Training, sgd_in_two_groups


def rates_used_after(jumped, then=None):
    run, used = Training(sgd_in_two_groups).until(100), []
    groups = run.inner.param_groups
    run.inner.register_step_pre_hook(lambda *_: used.append([group["lr"] for group in groups]))
    for rates, stop in ((jumped, 150), (then or jumped, 200)):
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        run.until(stop)
    assert run.is_well
    (finding,) = run.found()
    return used[-1], finding.message


def test_a_group_whose_rate_did_not_jump_keeps_it():
    used, message = rates_used_after([0.005, 3.0])
    assert used == pytest.approx([0.005, 0.01], rel=0.1)
    assert used[0] <= 0.005
    assert "the others keep their share" in message


def test_groups_that_jump_together_keep_their_proportion():
    used, message = rates_used_after([1.5, 3.0])
    assert used == pytest.approx([0.005, 0.01], rel=0.1)
    assert "Its learning rates are held" in message


def test_a_spared_group_still_follows_its_schedule():
    used, _ = rates_used_after([0.005, 3.0], then=[0.001, 3.0])
    assert used == pytest.approx([0.001, 0.01], rel=0.1)


def test_undoing_the_jump_gives_every_group_its_own_rate_again():
    used, _ = rates_used_after([0.005, 3.0], then=[0.005, 0.01])
    assert used == pytest.approx([0.005, 0.01], rel=0.1)

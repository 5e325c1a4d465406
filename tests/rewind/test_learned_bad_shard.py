"""A stretch of other data that the model learns is a bad shard only if it is short and alone."""

import pytest
import torch

from benchmarks.guards.harness import train
from benchmarks.guards.healthy.everyday import sorted_classes
from benchmarks.guards.ours import default_policy
from benchmarks.rewind.rescue import rewinding
from tests.rewind.training import Training


def with_shard(run, start, stop, relabel=torch.neg):
    run.until(start).relabel = relabel
    run.until(stop).relabel = lambda targets: targets
    return run


def test_a_shard_that_the_model_has_learned_is_taken_back_within_a_few_steps():
    run = with_shard(Training(), 400, 520)
    assert run.is_well  # on the wrong labels
    assert run.until(533).is_well  # eight steps to check the gradient, and five to show it
    (kept,) = (finding for finding in run.found() if finding.evidence["kept"])
    assert kept.evidence["to_step"] <= 400
    assert "jumped at step 400 and has jumped again" in kept.message
    assert kept.evidence["lr_factor"] == 1


def test_a_task_that_comes_back_is_forgotten_only_once():
    run = with_shard(with_shard(Training(), 300, 390), 800, 890)
    assert run.until(920).rewinds == 1
    assert [finding.evidence["cause"] for finding in run.found()].count("detour") == 1


def test_a_long_stretch_is_part_of_the_data():
    assert with_shard(Training(), 300, 450).until(480).rewinds == 0


def test_data_that_is_sorted_by_class_is_left_alone():
    assert train(sorted_classes, rewinding, 0) == train(sorted_classes, default_policy, 0)


def test_a_third_task_is_no_return():
    run = with_shard(Training(), 400, 520)
    run.relabel = lambda targets: 3 - targets
    assert run.until(540).rewinds == 0


@pytest.mark.parametrize("edit_at", [400, 520])
def test_the_programs_own_edits_are_no_shard(edit_at):
    run = Training()
    for step in (400, 520):
        run.until(step)
        last = run.model[-1]
        with torch.no_grad():
            (last.weight if step == edit_at else last.weight.data).mul_(0.2)
    assert run.until(530).rewinds == 0

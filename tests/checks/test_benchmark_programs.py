"""The programs of benchmarks/loops that test no single check of the running loop."""

import pytest

from tests.checks.loop.programs import assert_judged_rightly, each_program

pytestmark = pytest.mark.on_both_threads

# Each takes seconds to start its two ranks, so one stands for all. tests/distributed has more.
LEFT_TO_THE_BENCHMARK = (
    *("two_ranks_seeded_differently", "ddp_bypassed_from_step_34", "head_outside_ddp"),
    *("ranks_that_draw_the_same_data", "ddp_with_accumulation_under_no_sync", "fully_sharded"),
    *("gradients_averaged_by_hand", "zero_redundancy_optimizer", "tensor_parallel_on_one_batch"),
)
FILES = ("lost_updates", "repeated_data", "replica_drift", "architectures")


@each_program(*FILES, but=LEFT_TO_THE_BENCHMARK)
def test_mistake_is_named_and_correct_program_is_not(program, caplog):
    assert_judged_rightly(program, caplog)

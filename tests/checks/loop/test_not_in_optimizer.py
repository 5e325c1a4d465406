import pytest

from tests.checks.loop.programs import assert_judged_rightly, each_program

pytestmark = pytest.mark.on_both_threads


@each_program("not_in_optimizer", also_quick=("distillation",))
def test_mistake_is_named_and_correct_program_is_not(program, caplog):
    assert_judged_rightly(program, caplog)

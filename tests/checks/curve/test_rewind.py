import pytest

from tests.checks.curve.curves import (
    STEPS,
    guarded,
    healthy,
)
from tests.support import codes


@pytest.mark.parametrize(
    ("kept", "expected"), [(True, ["rewind"]), (False, ["loss_spike", "rewind"])]
)
def test_rewind_that_was_kept_accounts_for_the_spike_that_it_undid(kept, expected):
    loss = healthy() + 6 * ((STEPS >= 500) & (STEPS <= 510))
    mark = {"from_step": 510, "to_step": 480, "kept": kept}
    findings = guarded(loss, details={511: {"rewind": mark}})
    assert codes(findings) == expected
    assert (findings[-1].evidence, findings[-1].severity) == (mark, "warning" if kept else "info")

import pytest
from torch.utils.data import TensorDataset

from tests.checks.batch.regression import fit, pairs, shuffled
from tests.checks.curve.curves import (
    STEPS,
    findings_for,
    healthy,
)
from tests.support import only


@pytest.mark.parametrize(
    "each_step",
    [
        lambda model: model.bias.register_hook(lambda gradient: gradient),
        lambda model: model.register_forward_hook(lambda *_: None),
    ],
)
def test_hook_that_is_registered_on_every_step(each_step):
    findings = fit(shuffled(TensorDataset(*pairs())), 2, each_step).findings()
    assert only(findings, "hook_leak").severity == "warning"


@pytest.mark.parametrize("hooks", [STEPS // 200, 50 * (STEPS > 500), STEPS % 300])
def test_hooks_that_are_few_or_added_once_or_removed_again_are_no_leak(hooks):
    assert findings_for(healthy(), hooks=hooks) == []

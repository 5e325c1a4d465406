import pytest
from torch.utils.data import TensorDataset

from tests.checks.batch.regression import fit, pairs, shuffled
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

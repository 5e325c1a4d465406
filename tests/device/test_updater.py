"""torch's fused kernels, called directly on the device."""

import pytest

from tests.updaters.test_kernels import OPTIMIZERS, Twins


@pytest.mark.parametrize("name", ["Adam", "Nesterov"])
def test_direct_calls_are_bit_identical_to_the_fused_optimizers(card, name):
    twins = Twins(OPTIMIZERS[name], card.device)
    twins.step()
    assert [twins.step(absent) for absent in ((), (1,))] == [True, True]
    assert twins.guarded.sync_free

"""The checks of the loop, when the values that they ask for come some steps late."""

import pytest
import torch

from pymonitor import MonitoredOptimizer
from tests.support import codes


@pytest.mark.parametrize("clears", [True, False])
def test_checks_of_the_loop_never_wait_for_the_device(card, clears):
    params = {name: torch.nn.Parameter(torch.ones(3, device=card.device)) for name in "ab"}
    model = torch.nn.ParameterDict(params)
    optimizer = MonitoredOptimizer(torch.optim.SGD([model.a], 0.01), model)
    with card.no_reads():
        for step in range(20):
            (model.a * model.b).sum().backward()
            optimizer.step()
            if clears:
                model.a.grad.data.zero_()
            if step == 17:
                card.catch_up()
    expected = {"not_in_optimizer"} | (set() if clears else {"stale_gradients"})
    assert set(codes(optimizer.findings())) == expected

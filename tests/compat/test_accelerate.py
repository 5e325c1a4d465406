"""These fail when Accelerate changes what compat/accelerate.py knows of it."""

import pytest
import torch
from torch.utils.data import DataLoader

from pymonitor.compat import accelerate

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def accelerator():
    library = pytest.importorskip("accelerate")
    library.state.AcceleratorState._reset_state(reset_partial_state=True)
    return library.Accelerator(cpu=True)


@pytest.mark.parametrize("dispatches", [False, True])
def test_prepared_loader_runs_a_plain_one_by_its_lead_ahead(accelerator, dispatches):
    accelerator.dataloader_config.dispatch_batches = dispatches
    loader, fetched = accelerator.prepare(DataLoader(torch.arange(8), 2)), []
    iterator = accelerate.start_if_prepared(loader)
    assert accelerate.loader_behind(iterator) is loader

    def begin(base):
        return (fetched.append(batch) or batch for batch in base)

    with accelerate.plain_pass_begun_by(loader, begin):
        assert next(iterator).tolist() == [0, 1]
    assert len(fetched) == 1 + accelerate.lead_of(loader) == 2
    assert accelerate.loader_behind(iterator) is None
    assert accelerate.gives_whole_batches(loader)
    assert accelerate.batches_to_skip(loader) == 0
    assert hasattr(loader, "slice_fn") == dispatches


def test_overflow_is_told_through_the_patched_step(accelerator):
    from accelerate.optimizer import patch_optimizer_step

    prepared = accelerator.prepare(optimizer := torch.optim.SGD([torch.ones(1)]))
    assert accelerate.optimizer_inside(prepared) is optimizer
    (step := patch_optimizer_step(prepared, optimizer.step))()
    assert prepared._accelerate_step_called
    accelerate.tell_of_overflow(step)
    assert not prepared._accelerate_step_called

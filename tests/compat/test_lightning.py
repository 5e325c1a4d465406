"""These fail when Lightning changes what compat/lightning.py knows of it."""

import importlib
import sys

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from pymonitor.compat import lightning

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def library():
    return pytest.importorskip("lightning.pytorch")


def test_it_asks_about_scaling_from_the_function_that_we_know(library):
    class Asked:
        @property
        def _step_supports_amp_scaling(self):
            return lightning.is_asking_about_scaling(sys._getframe(1))

    assert lightning.leaves_unscaling_to(Asked())
    assert not Asked()._step_supports_amp_scaling


def test_its_proxy_holds_the_optimizer(library):
    optimizer = torch.optim.SGD([torch.ones(1)])
    proxy = library.core.optimizer.LightningOptimizer(optimizer)
    assert lightning.without_proxy(proxy) is lightning.without_proxy(optimizer) is optimizer


def test_its_launchers_make_their_commands_where_we_look(library):
    for launcher in map(importlib.import_module, lightning.LAUNCHERS[:2]):
        assert all(callable(getattr(launcher, name)) for name in lightning.COMMAND_MAKERS)


def test_its_loop_begins_a_stream_and_fetches_ahead_as_we_expect(library):
    from lightning.pytorch.plugins.environments import LightningEnvironment

    seen, fetched = {}, []

    class Stream(IterableDataset):
        def __iter__(self):
            return (fetched.append(number) or float(number) for number in range(4))

    class Noting(DataLoader):
        def __iter__(self):
            seen["is_the_loop"] = lightning.is_loop_iterating(sys._getframe(1))
            return super().__iter__()

    class Module(library.LightningModule):
        def training_step(self, batch):
            fetcher = self.trainer.fit_loop._data_fetcher
            seen["leads"] = len(fetched) - 1, lightning.lead_of(fetcher, loader.dataset)
            seen["loaders"] = lightning.training_loaders(self.trainer).flattened
            self.trainer.should_stop = True

        def configure_optimizers(self):
            return torch.optim.SGD([torch.ones(1, requires_grad=True)])

    environment, loader = LightningEnvironment(), Noting(Stream())
    trainer = library.Trainer(accelerator="cpu", plugins=[environment], barebones=True, max_steps=1)
    trainer.fit(Module(), loader)
    assert seen == {"is_the_loop": True, "leads": (1, 1), "loaders": [loader]}
    assert not lightning.fetches_for_itself(Module())

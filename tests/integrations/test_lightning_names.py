"""What must not depend on the name of Lightning's package, or on the wrapper's class."""

import importlib
import math

import pytest
import torch
from torch.utils.data import DataLoader

from pymonitor import MonitoredOptimizer
from tests.support import only, run_python

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
PACKAGES = ["lightning.pytorch", "pytorch_lightning"]


def fit(package, folder, callbacks, configure=lambda optimizer: optimizer):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return configure(torch.optim.AdamW(self.parameters()))

    environments = importlib.import_module(f"{package.__name__}.plugins.environments")
    data = torch.randn(80, 4)
    data[41, 0] = math.nan
    package.Trainer(
        accelerator="cpu",
        plugins=[environments.LightningEnvironment()],
        max_epochs=1,
        callbacks=callbacks,
        logger=package.loggers.CSVLogger(folder),
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), DataLoader(data, 4))


def bad_samples(name, folder):
    from pymonitor.integrations.lightning import MonitorCallback

    fit(importlib.import_module(name), folder, [callback := MonitorCallback()])
    return only(callback.monitors[0].findings(), "bad_samples").evidence["indices"]


@pytest.mark.parametrize("name", PACKAGES)
def test_bad_sample_is_named(name, tmp_path):
    assert bad_samples(name, tmp_path) == [41]


def test_only_pytorch_lightning_need_be_installed(tmp_path):
    source = f"""
        import sys
        sys.modules["lightning"] = None
        from tests.integrations.test_lightning_names import bad_samples
        print(bad_samples("pytorch_lightning", {str(tmp_path)!r}))
    """
    assert run_python(source).stdout == "[41]\n"


def scheduled(optimizer):
    return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


@pytest.mark.parametrize(
    ("configure", "key"),
    [
        (lambda optimizer: optimizer, "lr-AdamW"),
        (scheduled, "lr-AdamW"),
        (MonitoredOptimizer, "lr-AdamW"),
        (lambda optimizer: scheduled(MonitoredOptimizer(optimizer)), "lr-MonitoredOptimizer"),
    ],
)
def test_rate_is_logged_once_under_its_optimizers_name(tmp_path, configure, key):
    from pymonitor.integrations.lightning import MonitorCallback

    package = importlib.import_module(PACKAGES[0])
    rates = package.callbacks.LearningRateMonitor()
    fit(package, tmp_path, [rates, MonitorCallback()], configure)
    assert list(rates.lrs) == [key]

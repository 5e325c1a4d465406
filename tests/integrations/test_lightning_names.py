"""What must not depend on the name of Lightning's package, or on the wrapper's class."""

import importlib
import math
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from pymonitor import MonitoredOptimizer
from tests.run.programs import watch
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
    """As the callback names them, and as `pymonitor run` does."""
    from pymonitor.integrations.lightning import MonitorCallback

    package = importlib.import_module(name)
    fit(package, folder, callback := MonitorCallback())  # in no list, so its class is checked
    watched = watch(lambda: fit(package, folder, []), Path(folder, "watched"))
    findings = callback.monitors[0].findings(), watched.findings()
    return [only(each, "bad_samples").evidence["indices"] for each in findings]


@pytest.mark.parametrize("absent", ["lightning", "pytorch_lightning lightning_fabric", ""])
def test_bad_sample_is_named_with_either_package_or_both_installed(absent, tmp_path):
    names = [name for name in PACKAGES if name.partition(".")[0] not in absent.split()]
    source = f"""
        import sys
        sys.modules.update(dict.fromkeys({absent!r}.split()))
        from tests.integrations.test_lightning_names import bad_samples
        print([bad_samples(name, {str(tmp_path)!r} + "/" + name) for name in {names}])
    """
    assert run_python(source).stdout == f"{[[[41], [41]] for _ in names]}\n"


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

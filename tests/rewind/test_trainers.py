"""A broken weight and a jump of the rate, under each trainer and under torch.compile."""

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR

from tests.rewind.training import REWIND, Training, batch_at, make_model, sgd, spoil

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
STEPS = 170


class Spoiling(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.calls = make_model(), 0

    def forward(self, inputs, labels):
        self.calls += 1
        if self.calls == 60:
            spoil(self.net[0].weight)
        return {"loss": (self.net(inputs) - labels).square().mean()}


def scheduled(model):
    optimizer = sgd(model)
    return optimizer, LambdaLR(optimizer, lambda step: 300 if step >= 120 else 1)


def assert_was_saved(model, monitor):
    rewinds = [finding.evidence for finding in monitor.findings() if finding.code == "rewind"]
    assert [(each["kept"], each["lr_factor"] < 0.01) for each in rewinds] == [
        (True, False),
        (True, True),
    ]
    assert monitor.summary()["rewinds"] == 2
    assert model(*batch_at(999))["loss"] < 0.3


def test_transformers(tmp_path):
    import transformers
    from accelerate.state import AcceleratorState

    from pymonitor.integrations.transformers import MonitoredTrainer

    AcceleratorState._reset_state(reset_partial_state=True)
    batches = map(batch_at, range(STEPS))
    rows = [{"inputs": x, "labels": y} for batch in batches for x, y in zip(*batch, strict=True)]
    settings = transformers.TrainingArguments(
        tmp_path,
        max_steps=STEPS,
        per_device_train_batch_size=32,
        max_grad_norm=0,
        use_cpu=True,
        disable_tqdm=True,
    )
    model = Spoiling()
    trainer = MonitoredTrainer(
        model, settings, train_dataset=rows, optimizers=scheduled(model), policy=REWIND
    )
    trainer.train()
    assert_was_saved(model, trainer.monitor)


def test_lightning(tmp_path):
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    from pymonitor.integrations.lightning import MonitorCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Spoiling()

        def training_step(self, batch):
            return self.model(*batch)

        def configure_optimizers(self):
            optimizer, schedule = scheduled(self)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    module, callback = Module(), MonitorCallback(policy=REWIND)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        plugins=[LightningEnvironment()],
        callbacks=[callback],
        default_root_dir=tmp_path,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, torch.utils.data.DataLoader(list(map(batch_at, range(STEPS))), None))
    assert_was_saved(module.model, *callback.monitors)


def test_compiled_code_goes_on_without_compiling_again():
    run = Training(model=torch.compile(make_model(), backend="aot_eager")).until(70)
    spoil(next(run.model.parameters()))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert run.until(100).is_well
    assert run.rewinds == 1

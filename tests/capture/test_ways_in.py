"""The wrapper, `pymonitor run` and the trainers record the same of the same program."""

import math
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from pymonitor import MonitoredOptimizer, diagnose, track
from tests.run.programs import watch
from tests.support import only, read_steps

pytestmark = pytest.mark.filterwarnings("ignore")
BATCH, SAMPLES, EPOCHS = 4, 32, 2


class Program(NamedTuple):
    micro_batches: int = 1
    bad_sample: int | None = None
    workers: int = 0

    def parts(self):
        torch.manual_seed(0)
        model, inputs = Regression(4, 1), torch.randn(SAMPLES, 4)
        if self.bad_sample is not None:
            inputs[self.bad_sample, 1] = math.nan
        rows = [{"inputs": row, "labels": row[:1] * 2} for row in inputs]
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
        return model, optimizer, schedule, DataLoader(rows, BATCH, num_workers=self.workers)


class Regression(nn.Linear):
    def forward(self, inputs, labels):
        return {"loss": (super().forward(inputs) - labels).square().mean()}


def own_loop(program, wraps, folder):
    model, optimizer, schedule, loader = program.parts()
    if wraps:
        optimizer = MonitoredOptimizer(optimizer, model, log_dir=folder)
    for _ in range(EPOCHS):
        for index, batch in enumerate(track(loader, optimizer) if folder else loader, 1):
            (loss := model(**batch)["loss"] / program.micro_batches).backward()
            if folder:
                optimizer.observe(loss)
            if index % program.micro_batches == 0:
                optimizer.step(), optimizer.zero_grad(), schedule.step()
    return wraps and optimizer.close()


def with_lightning(program, wraps, folder):
    lightning = pytest.importorskip("lightning")
    from pymonitor.integrations.lightning import MonitorCallback

    model, optimizer, schedule, loader = program.parts()

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    (module := Module()).model = model
    callbacks = [MonitorCallback(log_dir=folder)] if wraps else []
    fit(lightning, module, loader, callbacks, accumulate_grad_batches=program.micro_batches)


def fit(lightning, module, loader, callbacks, **settings):
    from lightning.pytorch.plugins.environments import LightningEnvironment

    lightning.Trainer(
        accelerator="cpu",
        plugins=[LightningEnvironment()],
        max_epochs=EPOCHS,
        callbacks=callbacks,
        barebones=True,
        **settings,
    ).fit(module, loader)


def with_transformers(program, wraps, folder):
    transformers = pytest.importorskip("transformers")
    from accelerate.state import AcceleratorState

    from pymonitor.integrations.transformers import MonitoredTrainer

    AcceleratorState._reset_state(reset_partial_state=True)
    model, optimizer, schedule, loader = program.parts()
    arguments = transformers.TrainingArguments(
        "trainer",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=program.micro_batches,
        dataloader_num_workers=program.workers,
        train_sampling_strategy="sequential",
        max_grad_norm=0,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    kind, ours = (MonitoredTrainer, {"log_dir": folder}) if wraps else (transformers.Trainer, {})
    pair = optimizer, schedule
    kind(model, arguments, train_dataset=loader.dataset, optimizers=pair, **ours).train()


def record(train, way, program, folder):
    if way == "wrapper":
        train(program, True, folder)
    else:
        watch(lambda: train(program, way != "command", None), folder, guards=True)
    fields = ("action", "epoch", "batches", "samples", "lr")
    steps = read_steps(folder)
    bad = program.bad_sample and only(diagnose(folder), "bad_samples").evidence["indices"]
    losses = [float(step["loss"]) for step in steps]
    return [[step[field] for field in fields] for step in steps], bad, losses


@pytest.mark.parametrize("program", [Program(), Program(2, 21), Program(4, 6, workers=1)], ids=str)
@pytest.mark.parametrize("way", ["wrapper", "command", "command and wrapper"])
@pytest.mark.parametrize(
    "train",
    [
        own_loop,
        *(pytest.param(t, marks=pytest.mark.slow) for t in (with_lightning, with_transformers)),
    ],
)
def test_same_losses_samples_and_rates(tmp_path, monkeypatch, train, way, program):
    monkeypatch.chdir(tmp_path)
    model, optimizer, schedule, loader = program.parts()
    steps, losses = [], []
    for epoch in range(EPOCHS):
        batches = list(loader)
        for start in range(0, len(batches), count := program.micro_batches):
            loss = sum(model(**batch)["loss"] for batch in batches[start : start + count]) / count
            action = "apply" if loss.isfinite() else "skip"
            steps.append([action, epoch, count, count * BATCH, schedule.get_last_lr()])
            losses.append(loss.item())
            if action == "apply":
                loss.backward()
            optimizer.step(), optimizer.zero_grad(), schedule.step()

    *facts, recorded = record(train, way, program, tmp_path / "log")
    assert facts == [steps, program.bad_sample and [program.bad_sample]]
    assert recorded == pytest.approx(losses, rel=1e-5, nan_ok=True)


def test_wrapper_alone_records_the_rate(tmp_path):
    model, optimizer, schedule, _ = Program().parts()
    with MonitoredOptimizer(optimizer, model, log_dir=tmp_path) as wrapper:
        for _ in range(4):
            wrapper.step(), schedule.step()
    assert [step["lr"] for step in read_steps(tmp_path)] == [[0.05]] * 3 + [[0.025]]
    assert wrapper.last_step().scalars()["pymonitor/lr"] == 0.025


@pytest.mark.slow
@pytest.mark.parametrize("has_callback", [False, True])
def test_two_backward_passes_before_two_steps_keep_their_own_losses(tmp_path, has_callback):
    lightning = pytest.importorskip("lightning")
    from pymonitor.integrations.lightning import MonitorCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.weights = nn.ParameterList([torch.zeros(()), torch.zeros(())])

        def training_step(self, batch):
            self.zero_grad()
            for weight, loss in zip(self.weights, (1, 100), strict=True):
                self.manual_backward(weight * 0 + loss)
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD([weight]) for weight in self.weights]

    if has_callback:
        fit(lightning, Module(), DataLoader([0]), [MonitorCallback(log_dir=tmp_path)])
    else:
        watch(lambda: fit(lightning, Module(), DataLoader([0]), []), tmp_path)
    names = ("optimizer0" if has_callback else "", "optimizer1")
    losses = [[step["loss"] for step in read_steps(tmp_path / name)] for name in names]
    assert losses == [[1] * EPOCHS, [100] * EPOCHS]

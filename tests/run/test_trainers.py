"""The trainers, with none of our integrations."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset

from tests.run.programs import BAD_SAMPLE, loss_on, make_data, make_loader, watch, watch_unchanged
from tests.support import only

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def with_accelerate(bad, folder):
    accelerator = pytest.importorskip("accelerate").Accelerator(
        cpu=True, gradient_accumulation_steps=2
    )
    model = nn.Linear(4, 1)
    model, optimizer, loader, held_out = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), make_loader(bad), DataLoader(make_data(), 20)
    )
    for _ in range(2):
        list(held_out)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss_on(model, batch))
                optimizer.step()
                optimizer.zero_grad()
    return model.state_dict()


def with_transformers(bad, folder):
    transformers = pytest.importorskip("transformers")

    class Regression(nn.Linear):
        def forward(self, inputs, labels):
            return {"loss": functional.mse_loss(super().forward(inputs), labels)}

    def samples(bad):
        return [{"inputs": inputs, "labels": labels} for inputs, labels in make_data(bad)]

    arguments = transformers.TrainingArguments(
        str(folder),
        num_train_epochs=2,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    model = Regression(4, 1)
    transformers.Trainer(
        model, arguments, train_dataset=samples(bad), eval_dataset=samples(None)
    ).train()
    return model.state_dict()


def with_lightning(bad, folder, loader=None):
    lightning = pytest.importorskip("lightning")

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 1)

        def training_step(self, batch):
            return loss_on(self.layer, batch)

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        val_check_interval=3,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = make_loader(bad, shuffle=True) if loader is None else loader
    trainer.fit(model := Regression(), loader, DataLoader(make_data(), 20))
    return model.state_dict()


each_trainer = pytest.mark.parametrize(
    "train", [with_accelerate, with_transformers, with_lightning]
)


@each_trainer
def test_trainer_is_unchanged_and_its_bad_sample_is_named(tmp_path, train):
    pytest.importorskip(train.__name__.removeprefix("with_"))  # which may draw random numbers
    run = watch_unchanged(lambda: train(math.nan, tmp_path), tmp_path / "log")
    assert run.column("action") == ["apply"] * 10
    assert run.column("samples") == [8] * 10
    assert run.column("epoch") == [0] * 5 + [1] * 5
    assert only(run.findings(), "bad_samples").evidence["indices"] == [BAD_SAMPLE]
    assert "cannot" not in run.said


@each_trainer
def test_guard_saves_a_trainers_run(tmp_path, train):
    run = watch(lambda: train(math.nan, tmp_path), tmp_path / "log", guards=True)
    assert run.column("action").count("skip") == 2
    assert all(tensor.isfinite().all() for tensor in run.result.values())


def test_batch_that_lightning_has_fetched_ahead_goes_with_its_own_step(tmp_path):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(make_data(math.nan))

    run = watch(lambda: with_lightning(None, tmp_path, DataLoader(Stream(), 4)), tmp_path)
    finding = only(run.findings(), "nonfinite")
    assert (finding.step, finding.evidence["origin"]) == (2, "input")
    assert run.column("samples") == [8] * 10


@pytest.mark.parametrize("package", ["pytorch", "fabric"])
def test_lightning_starts_its_other_ranks_under_the_command(tmp_path, package):
    launcher = pytest.importorskip(f"lightning.{package}.strategies.launchers.subprocess_script")
    python, *program = launcher._basic_subprocess_cmd()
    run = watch(lambda: launcher._basic_subprocess_cmd(), tmp_path, guards=True)
    command = ["-m", "pymonitor", "run", f"--log-dir={tmp_path}", "--guard"]
    assert run.result == [python, *command, *program]

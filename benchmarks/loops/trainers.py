"""Trains a program's model under Transformers or Lightning."""

import contextlib
import io
import tempfile

import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader

from benchmarks.loops.parts import STEPS, adam, classes


def train_with_transformers(wrap, model, rows, steps=STEPS, optimizers=(None, None), **settings):
    import transformers

    from pymonitor.integrations.transformers import MonitoredTrainer

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=2,
            use_cpu=True,
            disable_tqdm=True,
            save_strategy="no",
            **settings,
        )
        data = {"train_dataset": rows, "eval_dataset": rows[:2]}
        trainer = MonitoredTrainer(model, arguments, optimizers=optimizers, **data)
        trainer.train()
    wrap.monitors.append(trainer.monitor)


def train_with_lightning(wrap, module, steps=STEPS, **settings):
    import lightning

    from pymonitor.integrations.lightning import MonitorCallback

    callback = MonitorCallback()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=steps,
        callbacks=callback,
        enable_model_summary=False,
        **quiet,
        **settings,
    )
    rows = list(zip(*next(classes(1, 128)), strict=True))
    has_validation = "validation_step" in vars(type(module))
    validation = DataLoader(rows[:8], 8) if has_validation else None
    trainer.fit(module, DataLoader(rows, 8, shuffle=True), validation)
    wrap.monitors += callback.monitors


def gpt2():
    import transformers

    config = transformers.GPT2Config(n_embd=24, n_layer=1, vocab_size=32, n_positions=8)
    return transformers.GPT2LMHeadModel(config)


def token_rows():
    return [{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 8))]


def lightning_classifier(net):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch):
            self.net(batch[0])

        def configure_optimizers(self):
            return adam(self)

    return Classifier()

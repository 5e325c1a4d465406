"""Programs under Transformers, Lightning and Accelerate."""

import contextlib
import io
import tempfile

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from benchmarks.loops.harness import ALLOWED_STEPS, FIRST, SECOND
from benchmarks.loops.parts import STEPS, adam, classes, mlp, regularised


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


@FIRST.slow
def transformers_language_model(wrap):
    settings = {"warmup_steps": 10, "eval_strategy": "steps", "eval_steps": 8}
    train_with_transformers(wrap, gpt2(), token_rows(), gradient_accumulation_steps=2, **settings)


@FIRST.slow
def lightning_with_validation(wrap):
    train_with_lightning(wrap, lightning_classifier(regularised()), accumulate_grad_batches=2)


@FIRST.slow
def lightning_gan(wrap):
    import lightning

    class Gan(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.generator, self.critic, self.automatic_optimization = mlp(6), mlp(1), False

        def training_step(self, batch):
            for optimizer, sign in zip(self.optimizers(), (-1, 1), strict=True):
                fake = self.critic(self.generator(torch.randn(8, 6)))
                optimizer.zero_grad()
                self.manual_backward(sign * (fake.mean() - self.critic(batch[0]).mean()))
                optimizer.step()

        def configure_optimizers(self):
            return adam(self.generator), adam(self.critic)

    train_with_lightning(wrap, Gan(), 2 * STEPS)


@FIRST.slow
def accelerate_with_accumulation(wrap):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    model, optimizer = accelerator.prepare(model := mlp(), wrap(adam(model), model))
    for x, y in classes(4 * STEPS):
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()


@FIRST.mistaken("wrong_loss_input", "net.squash", is_slow=True)
def lightning_with_a_softmax(wrap):
    train_with_lightning(wrap, lightning_classifier(mlp(squash=nn.Softmax(1))), ALLOWED_STEPS)


@FIRST.mistaken("not_in_optimizer", "transformer.wte.weight", is_slow=True)
def transformers_with_an_optimizer_of_the_blocks(wrap):
    optimizer = adam((model := gpt2()).transformer.h)
    train_with_transformers(wrap, model, token_rows(), ALLOWED_STEPS, (optimizer, None))


@SECOND.slow
def transformers_bert_with_checkpointing(wrap):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    model = transformers.BertForSequenceClassification(config).eval()  # as it would be loaded
    rows = [{"input_ids": row, "labels": row[0] % 2} for row in torch.randint(32, (64, 8))]
    train_with_transformers(wrap, model, rows, gradient_checkpointing=True)


@SECOND.slow
def lightning_in_bfloat16_with_a_frozen_part(wrap):
    net = regularised()
    net[:2].requires_grad_(False).eval()
    train_with_lightning(wrap, lightning_classifier(net), precision="bf16-mixed")

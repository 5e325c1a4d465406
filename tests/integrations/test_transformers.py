import math

import pytest
import torch

from pymonitor import MonitoredOptimizer, Policy
from tests.support import assert_bit_identical, read_steps

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
CPU = torch.device("cpu")


def make_trainer(
    folder, monitored=True, max_grad_norm=0.5, device=CPU, fp16=False, settings=(), **arguments
):
    import transformers
    from accelerate.state import AcceleratorState

    from pymonitor.integrations.transformers import MonitoredTrainer

    AcceleratorState._reset_state(reset_partial_state=True)
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_embd=24, n_layer=1, vocab_size=32, n_positions=16)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 16))]
    settings = transformers.TrainingArguments(
        folder,
        max_steps=8,
        learning_rate=0.01,
        adam_epsilon=0.01,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_grad_norm=max_grad_norm,
        logging_steps=1,
        save_steps=4,
        use_cpu=device == CPU,
        fp16=fp16,
        disable_tqdm=True,
        **dict(settings),
    )
    kind = MonitoredTrainer if monitored else transformers.Trainer
    trainer = kind(transformers.GPT2LMHeadModel(config), settings, train_dataset=rows, **arguments)
    if fp16:
        assert trainer.accelerator.native_amp or device == CPU  # where it turns fp16 off
        trainer.accelerator.native_amp = True
        trainer.accelerator.scaler = torch.amp.GradScaler(device.type, 256)
    return trainer


def watch_norms(trainer):
    import transformers

    class Watcher(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *arguments, model, **others):
            gradients = [param.grad for param in model.parameters()]
            norms.append(torch.nn.utils.get_total_norm(gradients).item())

    norms = []
    trainer.add_callback(Watcher)
    return norms


def logged(trainer, name):
    return [row[name] for row in trainer.state.log_history if name in row]


@pytest.mark.parametrize("max_grad_norm", [0.5, 0])
def test_losses_norms_and_clipping_are_the_plain_trainers(tmp_path, max_grad_norm):
    plain = make_trainer(tmp_path / "plain", False, max_grad_norm)
    plain.train()
    ours = make_trainer(
        tmp_path, True, max_grad_norm, policy=Policy(on_spike="log"), log_dir=tmp_path
    )
    ours.train()
    steps = read_steps(tmp_path)
    assert [line["loss"] for line in steps] == pytest.approx(logged(plain, "loss"), rel=1e-4)
    assert logged(ours, "grad_norm") == pytest.approx(logged(plain, "grad_norm"), rel=1e-4)
    assert {line["reason"] for line in steps} == {"max_norm" if max_grad_norm else None}
    torch.testing.assert_close(ours.model.state_dict(), plain.model.state_dict())


@pytest.mark.parametrize(("max_grad_norm", "optim"), [(0.1, "adamw_torch_fused"), (0, "sgd")])
def test_fp16_callbacks_see_true_gradients(device, tmp_path, max_grad_norm, optim):
    arguments = (max_grad_norm, device, True, {"optim": optim})
    plain = make_trainer(tmp_path / "plain", False, *arguments)
    plain.train()
    ours = make_trainer(tmp_path, True, *arguments, policy=Policy(on_spike="log"))
    seen = watch_norms(ours)
    ours.train()
    assert seen == pytest.approx(logged(ours, "grad_norm"), rel=1e-5)
    assert seen == pytest.approx(logged(plain, "grad_norm"), rel=5e-3)  # float16's rounding
    assert ours.monitor.summary()["clipped"] == (8 if max_grad_norm else 0)
    assert ours.monitor.sync_free


@pytest.mark.parametrize("fp16", [False, True])
def test_nan_is_seen_in_its_own_tensor_and_a_nan_loss_is_not_averaged_away(device, tmp_path, fp16):
    trainer = make_trainer(tmp_path, device=device, fp16=fp16, sinks=[(records := []).append])

    def factor(step):
        return math.nan if trainer.state.global_step == step else 1

    trainer.model.transformer.ln_f.bias.register_hook(lambda gradient: gradient * factor(2))
    trainer.model.lm_head.register_forward_hook(lambda _, inputs, logits: logits * factor(5))
    trainer.train()
    assert list(records[2].nonfinite) == ["transformer.ln_f.bias"]
    assert math.isnan(records[5].loss)
    assert [record.step for record in records if record.action == "skip"] == [2, 5]
    assert all(param.isfinite().all() for param in trainer.model.parameters())


def test_resume_with_and_without_the_monitor(tmp_path):
    whole = make_trainer(tmp_path)
    whole.train()
    resumed = make_trainer(tmp_path / "resumed")
    resumed.train(resume_from_checkpoint=tmp_path / "checkpoint-4")
    assert resumed.monitor.summary() == whole.monitor.summary()
    assert_bit_identical(resumed.model.state_dict(), whole.model.state_dict())
    plain = make_trainer(tmp_path / "plain", monitored=False)
    assert plain.train(resume_from_checkpoint=tmp_path / "checkpoint-4").global_step == 8


def test_training_again_keeps_one_monitor(device, tmp_path):
    trainer = make_trainer(tmp_path, device=device, fp16=True)
    trainer.train()
    trainer.train()
    assert trainer.monitor.summary()["steps"] == 16


def test_trainers_arguments_reach_an_optimizer_that_is_wrapped(tmp_path):
    trainer = make_trainer(tmp_path, max_grad_norm=0, policy=Policy(max_norm=0.1), log_dir=tmp_path)
    trainer.optimizer = wrapper = MonitoredOptimizer(torch.optim.AdamW(trainer.model.parameters()))
    trainer.train()
    assert trainer.monitor is wrapper
    assert [line["reason"] for line in read_steps(tmp_path)] == ["max_norm"] * 8

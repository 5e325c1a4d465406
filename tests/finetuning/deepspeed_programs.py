"""Programs that train under DeepSpeed and know nothing of pymonitor. Each runs on two ranks.

With `probes`, a program also notes DeepSpeed's own figures for each step.
"""

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad
from torch import distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from tests.finetuning.deepspeed_cases import BATCH, Setup

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# It asks oneDNN for kernels that only some processors have, but torch has slower ones for all.
type(get_accelerator()).is_fp16_supported = lambda _: True


class Network(nn.Module):
    """It has sizes that two ranks cannot share evenly, a frozen layer and a tied weight."""

    def __init__(self, recomputes=False):
        super().__init__()
        self.recomputes = recomputes
        self.frozen = nn.Linear(5, 5).requires_grad_(False)
        self.first, self.norm = nn.Linear(5, 9), nn.LayerNorm(9)
        self.second, self.tied, self.head = nn.Linear(9, 9), nn.Linear(9, 9), nn.Linear(9, 1)
        self.tied.weight = self.second.weight

    def forward(self, inputs):
        hidden = self.first(inputs + self.frozen(inputs) / 8)
        hidden = (
            checkpoint(self.norm, hidden, use_reentrant=True)
            if self.recomputes
            else self.norm(hidden)
        )
        return self.head(hidden + self.tied(self.second(hidden).tanh()).tanh())


def make_loader(setup):
    samples = 2 * BATCH * setup.accumulation * setup.steps
    inputs = torch.randn(samples, 5, generator=torch.Generator().manual_seed(1))
    targets = inputs.mean(1, keepdim=True) * 2
    if setup.bad_sample is not None:
        inputs[setup.bad_sample, 2] = setup.bad_value
    data = TensorDataset(inputs, targets)
    return DataLoader(data, BATCH, sampler=torch.utils.data.DistributedSampler(data, shuffle=False))


def make_config(setup):
    config = {
        "train_micro_batch_size_per_gpu": BATCH,
        "gradient_accumulation_steps": setup.accumulation,
        "gradient_clipping": 0.1,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"stage": setup.stage, "reduce_bucket_size": 1000, **setup.zero},
    }
    if setup.precision == "bf16":
        config["bf16"] = {"enabled": True}
    elif setup.precision == "fp16":
        config["fp16"] = {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}
    return config | setup.config


def make_engine(setup, wrap=lambda optimizer, model: optimizer):
    model = Network(setup.recomputes)
    matrices, others = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    groups = [{"params": matrices}, {"params": others, "lr": setup.lr / 2, "weight_decay": 0}]
    optimizer = wrap(torch.optim.AdamW(groups, setup.lr), model)
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=optimizer,
        lr_scheduler=torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 400),
        config=make_config(setup),
    )
    return engine


def full_weights(engine):
    weights, copies = {}, {}
    if hasattr(outer := engine.optimizer, "fp32_groups"):  # which no public function gives
        for params, group in zip(outer.fp16_groups, outer.fp32_groups, strict=True):
            copies.update(zip(params, group, strict=True))
    for name, param in engine.module.named_parameters():
        if param.requires_grad:
            master = copies[param] if copies else safe_get_full_fp32_param(param)
            weights[name] = (param if master is None else master).detach().clone()
    return weights


def probe(engine, losses, step):
    """Takes the step, and returns what DeepSpeed says of it."""
    loss = torch.tensor(sum(losses), dtype=torch.float64)
    dist.all_reduce(loss)
    scale = getattr(engine.optimizer, "loss_scale", 1) if engine.zero_optimization() else 1
    trained = ((name, p) for name, p in engine.module.named_parameters() if p.requires_grad)
    norms = {name: safe_get_full_grad(p).double().norm().item() / scale for name, p in trained}
    figures = {"loss": loss.item() / 2, "lr": engine.get_lr(), "norms": norms}
    before, skipped = full_weights(engine), engine.skipped_steps
    step()
    after, norm = full_weights(engine), engine.get_global_grad_norm()
    return figures | {
        "grad_norm": norm and float(norm),
        "is_skipped": engine.skipped_steps > skipped,
        "weight_norms": {name: w.double().norm().item() for name, w in before.items()},
        "ratios": {n: ((after[n] - w).norm() / w.norm()).item() for n, w in before.items()},
    }


def train(setup, probes=False, engine=None, until=None):
    engine, figures, losses = engine or make_engine(setup), [], []
    first = engine.global_steps * setup.accumulation
    loader = make_loader(setup)
    loader = (
        engine.deepspeed_io(loader.dataset, num_local_io_workers=0)
        if setup.uses_own_loader
        else loader
    )
    for number, (inputs, targets) in enumerate(loader):
        if number < first:
            continue
        outputs = engine(inputs.to(DTYPES[setup.precision]))
        loss = functional.mse_loss(outputs.float(), targets)
        if setup.bad_gradient == (engine.global_steps, dist.get_rank()):
            loss = loss + (outputs.float() * 0).sqrt().sum()
        if setup.huge_gradient == engine.global_steps:
            loss = loss + (outputs - outputs.detach()).sum() * 1e25
        if setup.backward == "engine":
            engine.backward(loss)
        else:
            (engine.scale(loss) if setup.backward == "scaled" else loss).backward()
        losses.append(loss.item() / setup.accumulation)
        if probes and engine.is_gradient_accumulation_boundary():
            figures.append(probe(engine, losses, engine.step))
            losses = []
        else:
            engine.step()
        if engine.global_steps == until:
            break
    return {"weights": full_weights(engine), "figures": figures}


def train_pipeline(probes=False):
    from deepspeed.pipe import PipelineModule

    setup = Setup(0, accumulation=2, steps=3)
    model = PipelineModule([nn.Linear(5, 5), nn.Linear(5, 1)], 2, loss_fn=functional.mse_loss)
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=make_config(setup))
    batches = iter(DataLoader(make_loader(setup).dataset, BATCH))
    for _ in range(setup.steps):
        engine.train_batch(batches)
    return {"weights": full_weights(engine)}


def train_accelerate(setup, probes=False):
    from accelerate import Accelerator, DeepSpeedPlugin
    from accelerate.state import AcceleratorState, PartialState

    AcceleratorState._reset_state(reset_partial_state=True)
    PartialState(cpu=True)  # without which it takes each rank on a CPU for a job of its own
    plugin = DeepSpeedPlugin(make_config(setup), zero3_init_flag=False)
    accelerator = Accelerator(deepspeed_plugin=plugin)
    assert accelerator.num_processes == 2
    model = Network()
    optimizer = torch.optim.AdamW(model.parameters(), setup.lr)
    loader = DataLoader(make_loader(setup).dataset, BATCH)
    engine, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    figures = probe_steps(engine) if probes else []
    for inputs, targets in loader:
        with accelerator.accumulate(engine):
            accelerator.backward(functional.mse_loss(engine(inputs), targets))
            optimizer.step()
            optimizer.zero_grad()
    return {"weights": full_weights(engine), "figures": figures}


def probe_steps(engine):
    """For a trainer that calls the engine itself. The list fills as it trains."""
    figures, losses, backward, step = [], [], engine.backward, engine.step

    def note_step():
        figures.append(probe(engine, losses, step))
        losses.clear()

    engine.backward = lambda *args, **kwargs: losses.append(backward(*args, **kwargs).item())
    engine.step = note_step
    return figures


def train_transformers(setup, folder, has_lora=False, resumes=False, probes=False):
    """A language model, whose every sequence counts upwards. It saves halfway."""
    import peft
    import transformers

    figures = []

    class Probe(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            nonlocal figures
            figures = probe_steps(trainer.model_wrapped)

    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=setup.accumulation,
        max_steps=setup.steps,
        save_steps=setup.steps // 2,
        learning_rate=setup.lr,
        warmup_steps=2,
        weight_decay=0.01,
        max_grad_norm=0.1,
        optim="adamw_torch",
        bf16=setup.precision == "bf16",
        deepspeed=make_config(setup),
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=33, num_hidden_layers=1, **sizes)
    )
    if has_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules="all-linear"))
    starts = torch.randint(33, (2 * BATCH * setup.accumulation * setup.steps, 1))
    rows = (starts + torch.arange(8) * torch.randint(1, 4, starts.shape)) % 33
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Probe] * probes)
    trainer.train(f"{folder}/checkpoint-{setup.steps // 2}" if resumes else None)
    return {"weights": full_weights(trainer.model_wrapped), "figures": figures}

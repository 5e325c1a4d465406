"""Skips, rewinds and checkpoints, where the optimizer's state is in 8 bits."""

import io
import math
from functools import partial

import bitsandbytes
import pytest
import torch
import torchao.optim
from torch import nn

from pymonitor import MonitoredOptimizer, Policy, diagnose
from tests.finetuning.recipes import lora, sft
from tests.finetuning.ways import each_way, train
from tests.run.programs import seeded, watch
from tests.support import assert_bit_identical, only, read_steps

pytestmark = pytest.mark.filterwarnings("ignore")
each_optimizer = pytest.mark.parametrize(
    "kind", [bitsandbytes.optim.AdamW8bit, torchao.optim.AdamW8bit], ids=["bitsandbytes", "torchao"]
)
WIDTH = 64  # both keep the state of a tensor under 4,096 elements in full precision


class Regression:
    def __init__(self, kind, **wrapping):
        self.model = nn.Sequential(
            nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh(), nn.Linear(WIDTH, WIDTH, bias=False)
        )
        self.optimizer = kind(self.model.parameters(), lr=3e-3)
        if wrapping:
            self.optimizer = MonitoredOptimizer(self.optimizer, self.model, **wrapping)

    def train(self, steps, nan_at=None):
        for step in steps:
            inputs = torch.randn(32, WIDTH, generator=torch.Generator().manual_seed(step))
            self.loss = (self.model(inputs) - inputs.roll(1, 1) / 2).square().mean()
            self.optimizer.zero_grad()
            (self.loss * (math.nan if step == nan_at else 1)).backward()
            if isinstance(self.optimizer, MonitoredOptimizer):
                self.optimizer.observe(self.loss)
            self.optimizer.step()
        return self

    def state(self):
        """With the codes and the scales that lie inside torchao's tensors."""
        tensors = {f"weight {n}": param.detach() for n, param in enumerate(self.model.parameters())}
        for number, param in enumerate(self.model.parameters()):
            for key, value in self.optimizer.state[param].items():
                is_packed = hasattr(value, "codes")
                parts = (value.codes, value.scale) if is_packed else (torch.as_tensor(value),)
                tensors |= {f"{key} {number} {n}": part for n, part in enumerate(parts)}
        assert any(tensor.dtype == torch.uint8 for tensor in tensors.values())
        return tensors


def under(way, kind, folder, program, **settings):
    """`program` takes a `Regression` that is guarded in this way, and returns it."""
    policy = Policy(**settings)
    if way == "run":
        return watch(lambda: program(Regression(kind)), folder, guards=True, policy=policy).result
    done = seeded(lambda: program(Regression(kind, policy=policy, log_dir=folder)))
    done.optimizer.close()
    return done


@each_way
@each_optimizer
@pytest.mark.parametrize("nan_at", [0, 10])
def test_skipped_step_leaves_no_trace(kind, way, nan_at, tmp_path):
    bare = seeded(lambda: Regression(kind).train(step for step in range(20) if step != nan_at))
    guarded = under(way, kind, tmp_path, lambda run: run.train(range(20), nan_at))
    assert_bit_identical(guarded.state(), bare.state())
    assert [step["step"] for step in read_steps(tmp_path) if step["action"] == "skip"] == [nan_at]


@each_way
@each_optimizer
def test_rewind_replaces_broken_weights_and_state(kind, way, tmp_path):
    def program(run):
        run.train(range(150))
        with torch.no_grad():
            run.model[0].weight[0, 0] = math.nan
            for key, value in run.optimizer.state[run.model[0].weight].items():
                if key in ("absmax1", "exp_avg"):
                    getattr(value, "scale", value).fill_(math.nan)
        return run.train(range(150, 300))

    bare = seeded(lambda: Regression(kind).train(range(150)))
    rewound = under(way, kind, tmp_path, program, on_divergence="rewind")
    assert only(diagnose(tmp_path), "rewind")
    assert all(tensor.isfinite().all() for tensor in rewound.state().values())
    assert rewound.loss < bare.loss


@each_optimizer
@pytest.mark.parametrize(("saver", "loader"), [(True, True), (True, False), (False, True)])
def test_checkpoint_goes_between_wrapped_and_bare(kind, saver, loader):
    def make(is_wrapped):
        return Regression(kind, **({"policy": Policy()} if is_wrapped else {}))

    first, second = make(saver).train(range(10)), make(loader)
    torch.save((first.model.state_dict(), first.optimizer.state_dict()), file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    second.model.load_state_dict(weights)
    second.optimizer.load_state_dict(state)
    assert_bit_identical(second.train(range(10, 20)).state(), first.train(range(10, 20)).state())
    if saver and loader:
        assert second.optimizer.summary()["steps"] == 20


@pytest.mark.parametrize("name", ["adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit"])
def test_trainer_is_unchanged_and_resumes(name, base, tmp_path):
    options = {"optim": name, "max_grad_norm": 0, "save_strategy": "steps", "save_steps": 6}
    adapter = lora(r=128, target_modules=["q_proj"])  # so that its state is in 8 bits
    recipe = partial(sft, trainer={"peft_config": adapter}, max_steps=20, **options)
    bare = train("bare", recipe, base, tmp_path / "bare")
    for way in ("run", "wrapper"):
        for resume in (None, str(tmp_path / way / "output/checkpoint-6")):
            watched = train(way, recipe, base, tmp_path / way, resume)
            assert_bit_identical(watched.weights(), bare.weights())
            assert watched.warnings() == []

"""A sound fine-tune is left as it is, is recorded as its trainer logs it, and gets no warning."""

from functools import partial

import pytest
import torch
from peft import get_peft_model
from transformers import BitsAndBytesConfig

from tests.finetuning import recipes
from tests.finetuning.recipes import completions, dpo, grpo, load, lora, plain, sft
from tests.finetuning.ways import each_way, train
from tests.support import assert_bit_identical, read_steps

pytestmark = pytest.mark.filterwarnings("ignore")


def checkpointed(recipe, is_reentrant):
    how = {"use_reentrant": is_reentrant}
    return partial(recipe, gradient_checkpointing=True, gradient_checkpointing_kwargs=how)


def qlora(make, base, folder, **options):
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = load(base, device_map="cpu", quantization_config=four_bits)
    return sft(make, base, folder, {"model": model}, gradient_checkpointing=True, **options)


def with_idle_adapter(model):
    (adapted := get_peft_model(model, lora())).add_adapter("other", lora())
    return adapted


def rare_reward(completions, **others):
    return [float(text.startswith("a3")) for text in completions]


RECIPES = {
    "lora": plain,
    "lora beside an idle adapter": partial(plain, adapt=with_idle_adapter),
    "sft on completions": sft,
    "sft with accumulation and evaluation": partial(
        sft,
        trainer={"eval_dataset": completions(16, seed=1)},
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=8,
    ),
    "sft padded with the end token": partial(
        sft, trainer={"processing_class": recipes.make_tokenizer("<eos>")}
    ),
    "sft packed": partial(sft, packing=True, max_length=32),
    "sft free of padding": partial(sft, padding_free=True, max_length=None),
    "sft in bfloat16": partial(sft, bf16=True),
    "sft with dora and a trained head": partial(
        sft, trainer={"peft_config": lora(use_dora=True, modules_to_save=["lm_head"])}
    ),
    "reentrant checkpoints": checkpointed(sft, True),
    "other checkpoints": checkpointed(sft, False),
    "qlora": qlora,
    "dpo": dpo,
    "dpo with a reference model": partial(dpo, trainer={"peft_config": None}, learning_rate=3e-4),
    "grpo": checkpointed(grpo, False),
    "grpo with a penalty, on reused samples": partial(grpo, beta=0.04, num_iterations=2),
    "grpo with mostly equal rewards": partial(grpo, trainer={"reward_funcs": rare_reward}),
}


def assert_recorded_as_logged(watched, bare):
    for name in ("loss", "grad_norm"):
        assert watched.recorded(name) == pytest.approx(bare.logged(name), rel=1e-5, abs=1e-7)


@pytest.mark.parametrize("name", RECIPES)
def test_recipe_is_unchanged_and_gets_no_warning(name, base, tmp_path):
    recipe = partial(RECIPES[name], max_grad_norm=0)
    bare = train("bare", recipe, base, tmp_path / "bare")
    for way in ("run", "wrapper"):
        watched = train(way, recipe, base, tmp_path / way)
        assert_bit_identical(watched.weights(), bare.weights())
        assert_recorded_as_logged(watched, bare)
        assert watched.warnings() == []


@pytest.mark.parametrize("recipe", [sft, dpo, grpo])
def test_trainers_clipping_is_its_own_under_run_and_within_rounding_in_the_wrapper(
    recipe, base, tmp_path
):
    """The wrapper clips by its own norm, whose last bit can differ from that of torch's."""
    recipe = partial(recipe, max_grad_norm=0.3, max_steps=8)
    bare = train("bare", recipe, base, tmp_path / "bare")
    assert min(bare.logged("grad_norm")) > 0.3
    for name, options in {"watched": {}, "guarded": {"guards": True}}.items():
        under_run = train("run", recipe, base, tmp_path / name, **options)
        assert_bit_identical(under_run.weights(), bare.weights())
        if not options:
            assert_recorded_as_logged(under_run, bare)
    wrapped = train("wrapper", recipe, base, tmp_path / "wrapped")
    torch.testing.assert_close(wrapped.weights(), bare.weights())
    assert_recorded_as_logged(wrapped, bare)


@pytest.mark.parametrize(("recipe", "way"), [(sft, "run"), (dpo, "wrapper"), (grpo, "wrapper")])
def test_run_that_is_long_enough_for_every_check_gets_no_finding(recipe, way, base, tmp_path):
    longer = partial(recipe, max_steps=150, warmup_steps=10)
    assert train(way, longer, base, tmp_path).findings() == []


@each_way
def test_reward_is_recorded(way, base, tmp_path):
    trained = train(way, partial(grpo, max_steps=4), base, tmp_path)
    recorded = [step["metrics"]["reward"] for step in read_steps(trained.folder)[1:]]
    assert recorded == pytest.approx(trained.logged("reward")[:-1])


@each_way
@pytest.mark.parametrize("recipe", [sft, dpo, grpo])
def test_resume_from_an_adapters_checkpoint(recipe, way, base, tmp_path):
    recipe = partial(recipe, save_strategy="steps", save_steps=4, max_steps=24)
    whole = train(way, recipe, base, tmp_path)
    checkpoint = tmp_path / "output/checkpoint-4"
    assert (checkpoint / "adapter_config.json").exists()
    resumed = train(way, recipe, base, tmp_path, resume=str(checkpoint))
    assert_bit_identical(resumed.weights(), whole.weights())
    assert resumed.warnings() == []

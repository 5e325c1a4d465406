"""The usual mistakes of a fine-tune are named."""

import math
from functools import partial

import pytest
from peft import PeftModel, get_peft_model
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from tests.finetuning import recipes
from tests.finetuning.recipes import grpo, load, lora, plain, sft
from tests.finetuning.ways import each_way, train
from tests.support import only

pytestmark = [pytest.mark.filterwarnings("ignore"), each_way]


def test_adapter_that_was_loaded_frozen(way, base, tmp_path):
    """Checkpointing gives the loss a graph, so nothing is raised."""
    get_peft_model(load(base), lora()).save_pretrained(tmp_path / "adapter")
    adapt = partial(PeftModel.from_pretrained, model_id=tmp_path / "adapter")
    trained = train(way, partial(plain, adapt=adapt, gradient_checkpointing=True), base, tmp_path)
    finding = only(trained.warnings(), "no_gradient")
    assert finding.evidence["kind"] == "frozen"
    assert "is_trainable=True" in finding.message


def test_adapter_that_checkpointing_cuts_off_while_the_head_learns(way, base, tmp_path):
    def adapt(model):
        adapted = get_peft_model(model, lora(modules_to_save=["lm_head"]))
        adapted.gradient_checkpointing_enable({"use_reentrant": True})
        adapted.disable_input_require_grads()
        return adapted

    (finding,) = train(way, partial(plain, adapt=adapt), base, tmp_path).warnings()
    assert (finding.code, finding.evidence["kind"]) == ("no_gradient", "checkpoint")
    assert all(".lora_" in name for name in finding.evidence["parameters"])


def cut_before_the_completion(rows):
    batch = DataCollatorForLanguageModeling(pad_token_id=0)(rows)
    return {name: tensor[:, :4] for name, tensor in batch.items()}


def test_truncation_that_leaves_trl_no_label(way, base, tmp_path):
    recipe = partial(sft, trainer={"data_collator": cut_before_the_completion})
    (finding,) = train(way, recipe, base, tmp_path).warnings()
    assert (finding.code, finding.evidence["cause"]) == ("dead_run", "no_labels")


def test_truncation_that_leaves_transformers_no_label(way, base, tmp_path):
    data = [{"input_ids": [5, 6, 7, 8, 9], "labels": [-100] * 4 + [9]}] * 64
    changes = {"data_collator": cut_before_the_completion, "train_dataset": data}
    trained = train(way, partial(plain, trainer=changes, max_steps=4), base, tmp_path)
    assert "every label ignored" in only(trained.warnings(), "bad_samples").message


def masking_by_id(rows):
    batch = DataCollatorForLanguageModeling(pad_token_id=1)(rows)
    batch["labels"][batch["labels"] == 1] = -100
    return batch


@pytest.mark.parametrize(
    "recipe",
    [partial(plain, pad_token="<eos>"), partial(sft, trainer={"data_collator": masking_by_id})],
    ids=["transformers", "trl"],
)
def test_end_token_that_is_masked_as_padding(recipe, way, base, tmp_path):
    (finding,) = train(way, recipe, base, tmp_path).warnings()
    assert finding.evidence["cause"] == "end_token_never_a_label"


@pytest.mark.parametrize(
    ("reward", "cause"), [(0.0, "equal_rewards"), (math.nan, "nonfinite_reward")]
)
def test_reward_that_is_the_same_for_all(reward, cause, way, base, tmp_path):
    def broken(completions, trainer_state, **others):
        is_broken = trainer_state.global_step >= 12
        return [reward] * len(completions) if is_broken else recipes.share_of_answers(completions)

    recipe = partial(grpo, trainer={"reward_funcs": broken}, max_steps=36)
    finding = only(train(way, recipe, base, tmp_path).warnings(), "dead_run")
    assert (finding.step, finding.evidence["cause"]) == (12, cause)


def test_one_infinite_reward(way, base, tmp_path):
    def unsafe(completions, trainer_state, **others):
        first, *rest = recipes.share_of_answers(completions)
        return [-math.inf if trainer_state.global_step == 3 else first, *rest]

    recipe = partial(grpo, trainer={"reward_funcs": unsafe}, max_steps=6)
    (finding,) = train(way, recipe, base, tmp_path).warnings()
    assert (finding.code, finding.step, finding.evidence["origin"]) == ("nonfinite", 3, "reward")


@pytest.fixture(scope="module")
def pretrained(base, tmp_path_factory):
    """Only a model that has learned something has something to lose."""
    folder = tmp_path_factory.mktemp("pretrained")
    recipe = partial(sft, trainer={"peft_config": None}, max_steps=100)
    train("bare", recipe, base, folder).trainer.save_model(folder)
    return folder


def test_rate_far_too_high(way, pretrained, tmp_path):
    trained = train(way, partial(sft, learning_rate=0.2, max_steps=60), pretrained, tmp_path)
    assert "is far too high" in only(trained.warnings(), "divergence").message


def test_rate_far_too_low(way, base, tmp_path):
    trained = train(way, partial(sft, learning_rate=1e-7, max_steps=110), base, tmp_path)
    assert only(trained.warnings(), "not_learning").evidence["cause"] == "rate_too_low"

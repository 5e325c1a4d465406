"""Fine-tunes of a tiny random Llama, on made-up text. They know nothing of pymonitor."""

import functools
import random

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    DataCollatorForLanguageModeling,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    PrinterCallback,
    Trainer,
    TrainingArguments,
)
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

QUESTIONS = [f"q{n}" for n in range(40)]
ANSWERS = [f"a{n}" for n in range(12)]
VOCABULARY = ["<pad>", "<eos>", "<unk>", "?", *QUESTIONS, *ANSWERS]


def make_tokenizer(pad_token="<pad>"):
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(VOCABULARY)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token=pad_token, eos_token="<eos>", unk_token="<unk>"
    )


def save_base_model(folder):
    config = LlamaConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
        initializer_range=0.15,  # so that a frozen head can give a confident answer
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def load(base, **options):
    return AutoModelForCausalLM.from_pretrained(base, **options)


def lora(**options):
    usual = {"r": 8, "lora_alpha": 16, "lora_dropout": 0.05, "target_modules": "all-linear"}
    return LoraConfig(task_type="CAUSAL_LM", **usual | options)


@functools.cache
def pairs(count, seed=0):
    """The right answer counts upwards from a word that the question's last word decides."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        asked = draw.choices(range(len(QUESTIONS)), k=draw.randint(3, 9))
        start, length = asked[-1] % 4, draw.randint(2, 6)
        rows.append(
            {
                "prompt": " ".join(QUESTIONS[n] for n in asked) + " ?",
                "chosen": " " + " ".join(ANSWERS[start : start + length]),
                "rejected": " " + " ".join(draw.choices(ANSWERS, k=length)),
            }
        )
    return rows


def completions(count=512, seed=0):
    rows = pairs(count, seed)
    return Dataset.from_list([{"prompt": r["prompt"], "completion": r["chosen"]} for r in rows])


def texts(count=512):
    return Dataset.from_list([{"text": r["prompt"] + r["chosen"]} for r in pairs(count)])


def share_of_answers(completions, **others):
    return [sum(w in ANSWERS for w in text.split()) / 6 for text in completions]


def arguments(kind, folder, **options):
    usual = {
        "max_steps": 24,
        "learning_rate": 3e-3,
        "per_device_train_batch_size": 8,
        "logging_steps": 1,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "bf16": False,
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
    }
    return kind(str(folder), **usual | options)


def sft(make, base, folder, trainer=(), **options):
    """`make(kind, **arguments)` makes the trainer, and `trainer` has other arguments for it."""
    given = {"model": load(base), "train_dataset": completions(), "peft_config": lora()}
    return _trainer(make, SFTTrainer, arguments(SFTConfig, folder, **options), given, trainer)


def plain(make, base, folder, trainer=(), adapt=None, pad_token="<pad>", **options):
    """Transformers' own trainer. `adapt` turns the base model into the one to train."""
    tokenizer, model = make_tokenizer(pad_token), load(base)
    given = {
        "model": adapt(model) if adapt else get_peft_model(model, lora()),
        "train_dataset": [tokenizer(text + " <eos>") for text in texts()["text"]],
        "data_collator": DataCollatorForLanguageModeling(tokenizer, mlm=False),
    }
    return _trainer(make, Trainer, arguments(TrainingArguments, folder, **options), given, trainer)


def dpo(make, base, folder, trainer=(), **options):
    data = Dataset.from_list(pairs(512))
    given = {"model": load(base), "train_dataset": data, "peft_config": lora()}
    return _trainer(make, DPOTrainer, arguments(DPOConfig, folder, **options), given, trainer)


def grpo(make, base, folder, trainer=(), **options):
    given = {
        "model": load(base),
        "train_dataset": completions().select_columns("prompt"),
        "peft_config": lora(),
        "reward_funcs": share_of_answers,
    }
    options = {"num_generations": 4, "max_completion_length": 6} | options
    return _trainer(make, GRPOTrainer, arguments(GRPOConfig, folder, **options), given, trainer)


def _trainer(make, kind, args, given, changes):
    given |= {"processing_class": make_tokenizer()} | dict(changes)
    trainer = make(kind, args=args, **given)
    trainer.remove_callback(PrinterCallback)
    return trainer

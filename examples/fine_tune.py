"""Fine-tunes DistilGPT2 with LoRA on a CPU, with a mistake that many tutorials make.

pymonitor run examples/fine_tune.py           # the loss falls, but the model never stops talking
pymonitor run examples/fine_tune.py --fixed

It needs transformers, accelerate and peft, and downloads 350 MB once.
"""

import random
import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)

MODEL = "distilbert/distilgpt2"
NAMES = ["Ada", "Ben", "Chen", "Dara", "Eve", "Femi", "Gus", "Hana"]
GOODS = ["apples", "books", "red chairs", "lamps", "old maps", "pens", "cups of tea", "tickets"]

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
# GPT-2 has no padding token. The collator masks the label of whichever one is chosen here.
tokenizer.pad_token = "^" if "--fixed" in sys.argv else tokenizer.eos_token


def make_sample() -> dict[str, list[int]]:
    name, count, goods = random.choice(NAMES), random.randint(2, 40), random.choice(GOODS)
    text = f"{name} wants {count} {goods}.\nOrder: {goods} x{count} for {name}"
    return tokenizer(text + tokenizer.eos_token)


adapter = LoraConfig(task_type="CAUSAL_LM", lora_alpha=32, fan_in_fan_out=True)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), adapter)
Trainer(
    model,
    TrainingArguments(
        "runs/fine_tune",
        max_steps=60,
        learning_rate=3e-3,
        per_device_train_batch_size=4,
        logging_steps=20,
        save_strategy="no",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    ),
    train_dataset=[make_sample() for _ in range(240)],
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
).train()

prompt = tokenizer("Hana wants 12 candles.\nOrder:", return_tensors="pt")
with torch.no_grad():
    tokens = model.eval().generate(**prompt, max_new_tokens=20, pad_token_id=tokenizer.pad_token_id)
print("The model writes:", repr(tokenizer.decode(tokens[0])))

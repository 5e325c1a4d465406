"""Fine-tunes a language model on Python's documentation, through an injected NaN.

python examples/with_transformers.py distilbert/distilgpt2
With no argument it trains a tiny GPT-2 from scratch, and downloads nothing.
"""

import math
import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, TrainingArguments

from pymonitor.integrations.transformers import MonitoredTrainer

text = " ".join(topics["types"].split())
if len(sys.argv) > 1:
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
    tokens = AutoTokenizer.from_pretrained(sys.argv[1])(text, verbose=False).input_ids
else:
    model = AutoModelForCausalLM.from_config(GPT2Config(n_embd=24, n_layer=1, vocab_size=256))
    tokens = list(text.encode())
rows = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens).unfold(0, 32, 32)]

trainer = MonitoredTrainer(
    model,
    TrainingArguments(
        "runs/transformers",
        max_steps=12,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        logging_steps=4,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
    ),
    train_dataset=rows,
    log_dir="runs/transformers",
)


def inject_nan(gradient: torch.Tensor) -> torch.Tensor:
    return gradient * math.nan if trainer.state.global_step == 5 else gradient


model.transformer.ln_f.bias.register_hook(inject_nan)
trainer.train()
print(trainer.monitor.summary())

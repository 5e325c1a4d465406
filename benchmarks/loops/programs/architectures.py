"""Correct programs for all the checks at once: Transformers' own models, made tiny, and others."""

import functools

import torch
from torch.nn import functional as F

from benchmarks.loops.harness import (
    PROGRAMS,
    Program,
    correct,
)
from benchmarks.loops.parts import (
    STEPS,
    adam,
    classes,
    descend,
    regularised,
)
from benchmarks.loops.trainers import (
    gpt2,
    token_rows,
    train_with_transformers,
)

# Each configuration takes those of these that it has.
_TINY = {
    **dict.fromkeys(("hidden_size", "d_model", "embedding_size", "projection_dim"), 16),
    **dict.fromkeys(("intermediate_size", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim"), 16),
    **dict.fromkeys(("hidden_dim", "decoder_hidden_size", "decoder_intermediate_size"), 16),
    **dict.fromkeys(("num_hidden_layers", "encoder_layers", "decoder_layers"), 2),
    **dict.fromkeys(("num_decoder_layers", "decoder_num_hidden_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("encoder_attention_heads", "decoder_num_attention_heads"), 2),
    **{"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    **{"decoder_start_token_id": 1, "head_dim": 8, "d_kv": 8, "image_size": 16, "patch_size": 4},
}
_SPEECH = {
    **{"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3), "layerdrop": 0.5},
    **{"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "mask_time_length": 2},
}
_STAGES = {"hidden_sizes": [8, 8], "depths": [1, 1]}
# Batches, lengths and numbers of labels are all 8, which makes the most shapes square.
_INPUTS = {
    "tokens": ("input_ids", lambda: torch.randint(3, 32, (8, 8))),
    "choices": ("input_ids", lambda: torch.randint(3, 32, (8, 8, 4))),
    "images": ("pixel_values", lambda: torch.randn(8, 3, 16, 16)),
    "sound": ("input_values", lambda: torch.randn(8, 200)),
    "spectra": ("input_features", lambda: torch.randn(8, 8, 16)),
    "series": ("past_values", lambda: torch.randn(8, 16, 1)),
    "text": ("labels", lambda: torch.randint(3, 32, (8, 8))),
    "class": ("labels", lambda: torch.randint(2, (8,))),
    "tags": ("labels", lambda: torch.randint(2, (8, 8))),
    "flags": ("labels", lambda: torch.rand(8, 8).round()),
    "score": ("labels", lambda: torch.randn(8)),
    "map": ("labels", lambda: torch.randint(2, (8, 16, 16))),
    "future": ("future_values", lambda: torch.randn(8, 8, 1)),
    "start": ("start_positions", lambda: torch.randint(8, (8,))),
    "end": ("end_positions", lambda: torch.randint(8, (8,))),
    "pairs": ("return_loss", lambda: True),
}
_MODELS = (
    ("LlamaForCausalLM", "tokens text", {}),
    ("LlamaForSequenceClassification", "tokens score", {"num_labels": 1}),
    ("MixtralForCausalLM", "tokens text", {"output_router_logits": True}),
    ("Gemma2ForCausalLM", "tokens text", {}),
    ("OPTForCausalLM", "tokens text", {"ffn_dim": 16, "word_embed_proj_dim": 16, "layerdrop": 0.3}),
    ("MambaForCausalLM", "tokens text", {"state_size": 4}),
    ("T5ForConditionalGeneration", "tokens text", {"decoder_start_token_id": 1}),
    ("BartForConditionalGeneration", "tokens text", {}),
    ("SwitchTransformersForConditionalGeneration", "tokens text", {"decoder_start_token_id": 1}),
    ("BertForMaskedLM", "tokens text", {}),
    ("BertForQuestionAnswering", "tokens start end", {}),
    ("BertForMultipleChoice", "choices class", {}),
    ("RobertaForSequenceClassification", "tokens flags", {"num_labels": 8}),
    ("DebertaV2ForTokenClassification", "tokens tags", {}),
    ("DistilBertForSequenceClassification", "tokens score", {"num_labels": 1}),
    ("ElectraForPreTraining", "tokens tags", {}),
    ("XLNetForSequenceClassification", "tokens class", {"d_inner": 16, "d_head": 8}),
    ("ViTForImageClassification", "images class", {}),
    ("ViTMAEForPreTraining", "images", {}),
    ("ResNetForImageClassification", "images class", _STAGES),
    ("ConvNextForImageClassification", "images class", _STAGES | {"num_stages": 2}),
    ("SegformerForSemanticSegmentation", "images map", {"sr_ratios": [2, 1, 1, 1]}),
    ("CLIPModel", "tokens images pairs", {}),
    ("SiglipModel", "tokens images pairs", {}),
    ("Wav2Vec2ForCTC", "sound text", _SPEECH),
    ("HubertForSequenceClassification", "sound class", _SPEECH),
    (
        "WhisperForConditionalGeneration",
        "spectra text",
        {"num_mel_bins": 8, "max_source_positions": 8},
    ),
    ("PatchTSTForPrediction", "series future", {"context_length": 16, "prediction_length": 8}),
)


def _tiny(defaults):
    """Settings for a configuration like this one."""
    settings = {
        defaults.attribute_map.get(name, name): value
        for name, value in _TINY.items()
        if isinstance(getattr(defaults, name, ""), int | None)
    }
    return settings | {name: _tiny(getattr(defaults, name)) for name in defaults.sub_configs}


def _train(name, inputs, settings, wrap):
    import transformers

    kind = getattr(transformers, name)
    model = kind(kind.config_class(**_tiny(kind.config_class()) | settings)).train()
    optimizer = wrap(torch.optim.AdamW(model.parameters()), model)
    for _ in range(STEPS):
        batch = {argument: make() for argument, make in map(_INPUTS.get, inputs.split())}
        descend(optimizer, model(**batch).loss)


PROGRAMS += (
    Program(m[0], functools.partial(_train, *m), "architectures", held_out_in=3, is_slow=True)
    for m in _MODELS
)


@correct(is_slow=True)
def compiled(wrap):
    model = torch.compile(regularised(), backend="aot_eager")
    optimizer = wrap(adam(model), model)
    for x, y in classes():
        descend(optimizer, F.cross_entropy(model(x), y))


@correct(is_slow=True)
def transformers_language_model(wrap):
    settings = {"warmup_steps": 10, "eval_strategy": "steps", "eval_steps": 8}
    train_with_transformers(wrap, gpt2(), token_rows(), gradient_accumulation_steps=2, **settings)

"""Training in `eval()` mode by mistake, and correct uses of that mode."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.loops.harness import correct, mistaken, mistaken_early_and_late
from benchmarks.loops.parts import (
    ALLOWED_STEPS,
    adam,
    classes,
    classify,
    descend,
    from_onset,
    regularised,
    validate,
)
from benchmarks.loops.trainers import (
    lightning_classifier,
    train_with_lightning,
    train_with_transformers,
)
from pymonitor import track


@mistaken_early_and_late("drop")
def no_train_after_validation(wrap, onset):
    optimizer = wrap(adam(model := regularised()), model)
    for is_wrong, x, y in from_onset(classes, onset):
        if is_wrong:
            validate(model)
        descend(optimizer, F.cross_entropy(model(x), y))


@mistaken("norm")
def new_model_in_eval_mode(wrap):
    optimizer = wrap(adam(model := regularised().eval()), model)
    for _, x, y in from_onset(classes):
        descend(optimizer, F.cross_entropy(model(x), y))


@mistaken("the model", held_out_in=1)
def functional_dropout_after_validation(wrap):
    class Gcn(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(6, 6), nn.Linear(6, 3)

        def forward(self, x):
            return self.last(F.dropout(self.first(x), 0.5, self.training))

    optimizer = wrap(adam(model := Gcn()), model)
    for x, y in classes(1 + ALLOWED_STEPS):
        descend(optimizer, F.cross_entropy(model(x), y))
        validate(model)


@mistaken("dropout", held_out_in=1)
def transformer_after_validation(wrap):
    model = nn.Sequential(nn.TransformerEncoderLayer(6, 2, 8), nn.Linear(6, 3))
    optimizer = wrap(adam(model), model)
    for step, (x, y) in enumerate(classes(10 + ALLOWED_STEPS)):
        if step == 10:
            validate(model)
        descend(optimizer, F.cross_entropy(model(x), y))


@correct()
def epochs_with_validation(wrap):
    optimizer = wrap(adam(model := regularised()), model)
    for _ in range(5):
        model.train()
        for x, y in classes(8):
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step(loss=loss)
            optimizer.zero_grad(set_to_none=False)
        validate(model)


@correct()
def accuracy_between_backward_and_step(wrap):
    optimizer = wrap(adam(model := regularised()), model)
    for x, y in classes():
        model.train()
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        validate(model)
        optimizer.step()


@correct()
def frozen_layers_and_frozen_batch_norm(wrap):
    model = regularised()
    model.body.requires_grad_(False)
    model.norm.eval()
    classify(wrap, model)


@correct()
def linear_probe_in_eval_mode(wrap):
    model = regularised().requires_grad_(False)
    optimizer = wrap(adam(model.head.requires_grad_()), model)
    model.eval()
    for x, y in classes():
        descend(optimizer, F.cross_entropy(model(x), y))


@correct()
def eval_to_turn_dropout_off(wrap):
    classify(wrap, nn.Sequential(nn.Linear(6, 12), nn.Dropout(), nn.Linear(12, 3)).eval())


@correct()
def eval_with_no_layer_that_minds(wrap):
    model = nn.Sequential(nn.Linear(6, 12), nn.Dropout(0.0), nn.LayerNorm(12), nn.Linear(12, 3))
    optimizer = wrap(adam(model), model)
    for x, y in classes():
        descend(optimizer, F.cross_entropy(model(x), y))
        model.eval()


@correct(held_out_in=2)
def full_batch_graph_network_evaluated_after_each_step(wrap):
    optimizer = wrap(adam(model := regularised()), model)
    (x, y), links = next(classes(1, 16)), torch.rand(16, 16).softmax(1)
    for _ in range(40):
        model.train()
        for features, labels in track([(x, y)], optimizer, progress=False):
            scores = (links @ model(features)).log_softmax(1)
            descend(optimizer, F.nll_loss(scores[:8], labels[:8]))
        validate(model)


@correct(is_slow=True)
def lightning_with_validation(wrap):
    train_with_lightning(wrap, lightning_classifier(regularised()), accumulate_grad_batches=2)


@correct(held_out_in=1, is_slow=True)
def transformers_bert_with_checkpointing(wrap):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    model = transformers.BertForSequenceClassification(config).eval()  # as it would be loaded
    rows = [{"input_ids": row, "labels": row[0] % 2} for row in torch.randint(32, (64, 8))]
    train_with_transformers(wrap, model, rows, gradient_checkpointing=True)


@correct(held_out_in=1, is_slow=True)
def lightning_in_bfloat16_with_a_frozen_part(wrap):
    net = regularised()
    net[:2].requires_grad_(False).eval()
    train_with_lightning(wrap, lightning_classifier(net), precision="bf16-mixed")

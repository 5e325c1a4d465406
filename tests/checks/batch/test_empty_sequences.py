"""A sequence with nothing in it is named if it made the NaN, and only then."""

import math

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from pymonitor import MonitoredOptimizer, diagnose, track
from tests.support import Run, codes, only

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker processes|fork)")


def samples(count=64):
    ids = torch.randint(1, 20, (count, 6))
    mask = (torch.arange(6) < torch.randint(3, 6, (count, 1))).long()
    labels = ids.masked_fill(mask == 0, -100)
    rows = zip(ids * mask, mask, labels, strict=True)
    return [dict(zip(("input_ids", "attention_mask", "labels"), r, strict=True)) for r in rows]


def causal(model, batch):
    return cross_entropy(model(batch["input_ids"])[:, :-1].mT, batch["labels"][:, 1:])


def pooled(model, ids, mask):
    return ((model(ids) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).square().mean()


def train(loader, loss_of, nan_from=math.inf, nan_at=None, **arguments):
    model = nn.Embedding(20, 20)
    optimizer = MonitoredOptimizer(torch.optim.Adam(model.parameters()), model, **arguments)
    for step, batch in enumerate(track(loader, optimizer, progress=False)):
        loss = loss_of(model, batch) * (math.nan if step >= nan_from or step == nan_at else 1)
        loss.backward()
        optimizer.step(loss=loss)
        optimizer.zero_grad()
    return optimizer


def named(optimizer, **arguments):
    return only(optimizer.findings(**arguments), "bad_samples")


@pytest.mark.parametrize("kept", [0, 1])
def test_batch_with_no_labels_is_named_though_single_rows_did_no_harm(tmp_path, kept):
    data = samples()
    for index in (3, 17, 40, 41):
        data[index]["labels"][kept:] = -100
    with train(DataLoader(data, 2), causal, log_dir=tmp_path) as optimizer:
        assert named(optimizer).evidence["indices"] == [40, 41]
        assert "0/0" in named(optimizer).message
    message = only(diagnose(tmp_path), "nonfinite").message
    assert "ignored (-100) in batch['labels']" in message
    assert "no extreme value" not in message


@pytest.mark.parametrize("index", [1, 50])
def test_wholly_masked_row_is_named(index):
    data = samples()
    data[index]["attention_mask"][:] = 0
    data[index + 1]["labels"][:] = -100
    optimizer = train(DataLoader(data, 4), lambda m, b: pooled(m, *list(b.values())[:2]))
    assert named(optimizer).evidence["indices"] == [index]
    assert "wholly masked in batch['attention_mask']" in named(optimizer).message


@pytest.mark.parametrize("padding", [False, True])
def test_mask_with_no_name_may_mark_either_tokens_or_padding(padding):
    ids, mask = (torch.stack([s[key] for s in samples()]) for key in list(samples()[0])[:2])
    mask[50], mask[51] = 0, 1
    loader = DataLoader(TensorDataset(ids, mask.bool() ^ padding), 4)
    optimizer = train(loader, lambda model, batch: pooled(model, batch[0], batch[1] ^ padding))
    assert named(optimizer).evidence["indices"] == [50]


def test_full_row_is_not_taken_for_a_masked_one_whatever_the_masks_name():
    mask = torch.arange(6) < torch.tensor([[6], [3]])
    batch = {"input_ids": torch.arange(12).view(2, 6), "pad_mask": mask, "attn_mask": ~mask}
    optimizer = train([batch], lambda model, batch: model(batch["input_ids"]).sum(), nan_at=0)
    assert "bad_samples" not in codes(optimizer.findings())


def sort_and_pad(sequences):
    sequences.sort(key=len, reverse=True)
    return pad_sequence(sequences, batch_first=True)


@pytest.mark.parametrize(("batch_size", "workers"), [(4, 0), (4, 1), (1, 0)])
def test_empty_sequence_is_named_under_a_collate_function_that_sorts(batch_size, workers):
    data = [torch.randperm(19)[: 2 + index % 5] + 1 for index in range(32)]
    data[21] = data[21][:0]
    loader = DataLoader(data, batch_size, collate_fn=sort_and_pad, num_workers=workers)
    optimizer = train(loader, lambda model, ids: pooled(model, ids, ids > 0))
    assert named(optimizer).evidence["indices"] == ([] if workers else [21])
    assert named(optimizer, reread=True).evidence["indices"] == [21]
    assert loader.collate_fn is sort_and_pad


@pytest.mark.parametrize("harmless", [45, 61])
def test_row_whose_like_did_no_harm_before_or_after_is_not_blamed(harmless):
    data = samples()
    for index in (harmless, 53):
        data[index]["labels"][:] = -100
    findings = train(DataLoader(data, 4), causal, nan_at=13).findings()
    assert "bad_samples" not in codes(findings)
    assert "nonfinite" in codes(findings)


def test_row_that_comes_when_every_step_fails_is_not_blamed():
    data = samples()
    data[53]["labels"][:] = -100
    assert "bad_samples" not in codes(train(DataLoader(data, 4), causal, nan_from=10).findings())


def test_ignored_labels_are_not_blamed_for_a_gradient_when_the_loss_is_finite():
    data, run = samples(), Run()
    data[53]["labels"][:] = -100
    for step, _ in enumerate(track(DataLoader(data, 4), run.optimizer, progress=False)):
        run.step(poison=math.nan if step == 13 else None)
    findings = run.optimizer.findings()
    assert "bad_samples" not in codes(findings)
    assert "nonfinite" in codes(findings)


@pytest.mark.parametrize("has_labels", [False, True])
def test_no_labels_under_a_loss_that_avoids_the_nan(tmp_path, has_labels):
    data = samples()
    for sample in () if has_labels else data:
        sample["labels"][:] = -100

    def summed(model, batch):
        scores = model(batch["input_ids"]).mT
        return cross_entropy(scores * (0 if has_labels else 1), batch["labels"], reduction="sum")

    with train(DataLoader(data, 2), summed, log_dir=tmp_path) as optimizer:
        live = only(optimizer.findings(), "dead_run")
    assert live == only(diagnose(tmp_path), "dead_run")
    assert live.evidence.get("cause") == (None if has_labels else "no_labels")

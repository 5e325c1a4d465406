"""Under the Trainer, steps get their own batches, and training is as it was."""

import math

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from pymonitor import Policy
from tests.support import assert_bit_identical, codes, only, read_steps

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(torch.dropout(x, 0.1, True)) - labels).square().mean()}


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def rows(bad=()):
    x = torch.randn(44, 4, generator=torch.Generator().manual_seed(0))
    x[list(bad)] = math.nan
    return [{"x": row, "labels": row[:1].nan_to_num()} for row in x]


def make_trainer(folder, data, monitored=True, own_loader=False, model=None, **settings):
    import transformers
    from accelerate.state import AcceleratorState

    from pymonitor.integrations.transformers import MonitoredTrainer

    class Mine(*[MonitoredTrainer] * monitored, transformers.Trainer):
        def get_train_dataloader(self):
            return DataLoader(data, 4, True) if own_loader else super().get_train_dataloader()

    AcceleratorState._reset_state(reset_partial_state=True)
    torch.manual_seed(0)
    usual = {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "save_steps": 2}
    settings = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        max_grad_norm=0,
        use_cpu=True,
        disable_tqdm=True,
        **{**usual, **settings},
    )
    ours = {"log_dir": folder, "policy": Policy(on_spike="log")} if monitored else {}
    return Mine(model or Model(4, 1), settings, train_dataset=data, **ours)


LOADERS = [
    {},
    {"own_loader": True},
    {"dataloader_num_workers": 2, "dataloader_persistent_workers": True},
]


@pytest.mark.parametrize("options", LOADERS)
def test_training_is_bit_identical_and_each_step_is_timed(tmp_path, options):
    results = []
    for monitored in (False, True):
        (trainer := make_trainer(tmp_path, rows(), monitored, **options)).train()
        results.append((trainer.model.state_dict(), torch.get_rng_state()))
    assert_bit_identical(*results)
    steps = read_steps(tmp_path)
    expected = [(epoch, count, 4 * count) for epoch in range(2) for count in [2] * 5 + [1]]
    assert [(line["epoch"], line["batches"], line["samples"]) for line in steps] == expected
    assert all(0 < line["wait"] < line["seconds"] for line in steps[1:])
    assert "repeated_data" not in codes(trainer.monitor.findings())


@pytest.mark.parametrize("options", LOADERS)
def test_bad_samples_are_named_before_and_after_a_resume(tmp_path, options):
    bad = [0, 9, 17, 30, 43]
    for folder, checkpoint in ((tmp_path, None), (tmp_path / "on", tmp_path / "checkpoint-2")):
        trainer = make_trainer(folder, rows(bad), **options)
        trainer.train(resume_from_checkpoint=checkpoint)
        assert only(trainer.monitor.findings(), "bad_samples").evidence["indices"] == bad
    assert [line["epoch"] for line in read_steps(folder)] == [0] * 4 + [1] * 6


def test_stream_gives_step_and_row_after_a_resume(tmp_path):
    for folder, checkpoint in ((tmp_path, None), (tmp_path / "on", tmp_path / "checkpoint-2")):
        trainer = make_trainer(folder, Stream(rows([29])), max_steps=5)
        trainer.train(resume_from_checkpoint=checkpoint)
        assert only(trainer.monitor.findings(), "bad_samples").evidence["positions"] == [[3, 1]]


def test_stream_that_is_not_sharded_is_found(tmp_path):
    trainer = make_trainer(tmp_path, Stream(rows()), max_steps=5, dataloader_num_workers=2)
    trainer.train()
    assert only(trainer.monitor.findings(), "repeated_data").evidence["origin"] == "workers"


def test_training_again_from_the_same_seed_is_no_repeat(tmp_path):
    trainer = make_trainer(tmp_path, torch.utils.data.Subset(rows(), range(44)), num_train_epochs=1)
    trainer.train()
    trainer.train()
    assert "repeated_data" not in codes(trainer.monitor.findings())


def test_step_with_no_labels_names_its_samples(tmp_path):
    import transformers

    config = transformers.GPT2Config(n_embd=24, n_layer=1, vocab_size=32, n_positions=8)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (32, 8)).tolist()]
    for index in (1, *range(8, 12), *range(16, 24)):
        data[index]["labels"] = [-100] * 8
    model = transformers.GPT2LMHeadModel(config)
    settings = {"train_sampling_strategy": "sequential", "num_train_epochs": 1}
    (trainer := make_trainer(tmp_path, data, model=model, **settings)).train()
    assert only(trainer.monitor.findings(), "bad_samples").evidence["indices"] == [*range(16, 24)]


def test_mistake_in_the_losss_graph_is_found(tmp_path):
    class Broadcasting(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels.squeeze(1)).square().mean()}

    (trainer := make_trainer(tmp_path, rows(), model=Broadcasting(4, 1))).train()
    assert "loss_broadcast" in codes(trainer.monitor.findings())

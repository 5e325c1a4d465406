"""Under Lightning, steps get their own batches, and training is as it was."""

import copy
import math
import pickle

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from pymonitor import Policy
from pymonitor.capture.proxies import FollowedLoader
from pymonitor.checks.loop import LoopChecks
from tests.support import assert_bit_identical, codes, only, read_steps

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def rows(bad=(), count=44):
    data = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    data[list(bad)] = math.nan
    return data


def fit(folder, loaders, kind="Curious", monitored=True, resume=None, **settings):
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    from pymonitor.integrations.lightning import MonitorCallback
    from tests.integrations import lightning_modules

    callback = MonitorCallback(log_dir=folder, policy=Policy(on_spike="log"))
    trainer = lightning.Trainer(
        accelerator="cpu",
        plugins=[LightningEnvironment()],
        callbacks=[callback] * monitored,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": 2, "accumulate_grad_batches": 2, "val_check_interval": 3, **settings},
    )
    torch.manual_seed(0)
    module = getattr(lightning_modules, kind)()
    trainer.fit(module, loaders, DataLoader(rows([0], 4), 2), ckpt_path=resume)
    assert "process_dataloader" not in vars(trainer.strategy)
    assert "convert_input" not in vars(trainer.precision_plugin)
    return trainer, callback.monitors[0].findings() if monitored else None


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (rows(), {"shuffle": True}),
        (rows(), {"shuffle": True, "num_workers": 2, "persistent_workers": True}),
        (Stream(rows()), {}),
    ],
)
def test_training_is_bit_identical_and_each_step_is_timed(tmp_path, data, options):
    results, kind = [], "Plain" if options.get("num_workers") else "Curious"
    for monitored in (False, True):
        loader = DataLoader(data, 4, **options)
        trainer, findings = fit(tmp_path / str(monitored), loader, kind, monitored)
        results.append((trainer.model.state_dict(), torch.get_rng_state()))
    assert_bit_identical(*results)
    assert trainer.train_dataloader is loader
    steps = read_steps(tmp_path / "True")
    expected = [(epoch, count, 4 * count) for epoch in range(2) for count in [2] * 5 + [1]]
    assert [(line["epoch"], line["batches"], line["samples"]) for line in steps] == expected
    assert all(line["wait"] > 0 and line["seconds"] > 0 for line in steps[1:])
    assert not {"repeated_data", "bad_samples"} & set(codes(findings))


@pytest.mark.parametrize(("kind", "workers"), [("Curious", 0), ("Plain", 2), ("Fetching", 0)])
def test_bad_samples_are_named_before_and_after_a_resume(tmp_path, kind, workers):
    bad = [0, 9, 17, 30, 43]
    loader = DataLoader(rows(bad), 4, shuffle=True, num_workers=workers)
    # If the module fetches for itself, Lightning clears the gradients in the middle of a step.
    usual = {"accumulate_grad_batches": 1 if kind == "Fetching" else 2}
    _, findings = fit(tmp_path, loader, kind, max_epochs=1, **usual)
    assert only(findings, "bad_samples").evidence["indices"] == bad
    (checkpoint,) = tmp_path.glob("checkpoints/*")
    _, findings = fit(tmp_path / "on", loader, kind, resume=checkpoint, max_epochs=3, **usual)
    assert only(findings, "bad_samples").evidence["indices"] == bad
    assert read_steps(tmp_path / "on")[-1]["epoch"] == 2


def test_stream_that_is_read_ahead_gives_step_and_row(tmp_path):
    _, findings = fit(tmp_path, DataLoader(Stream(rows([25])), 4), limit_train_batches=8)
    assert only(findings, "bad_samples").evidence["positions"] == [[3, 1], [7, 1]]


def test_several_loaders_make_one_micro_batch(tmp_path):
    loaders = {"long": DataLoader(rows([41]), 4), "short": [DataLoader(rows([6], 16), 4)]}
    _, findings = fit(tmp_path, loaders, "Plain")
    assert only(findings, "bad_samples").evidence["indices"] == [41, 6]
    assert {line["batches"] for line in read_steps(tmp_path)} == {1, 2}


def test_stream_that_is_not_sharded_is_found(tmp_path):
    _, findings = fit(tmp_path, DataLoader(Stream(rows()), 4, num_workers=2), "Plain", max_epochs=1)
    assert only(findings, "repeated_data").evidence["origin"] == "workers"


def test_followed_loader_is_copied_as_the_plain_one():
    followed = FollowedLoader(DataLoader(rows(), 4), iter)
    for duplicate in (copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))):
        assert type(duplicate(followed)) is DataLoader


def test_each_loss_arrives_with_its_graph(tmp_path, monkeypatch):
    noted = []
    monkeypatch.setattr(LoopChecks, "on_loss", lambda _, loss: noted.append(loss))
    fit(tmp_path, DataLoader(rows(), 4), max_steps=2)
    assert sum(loss is not None and loss.grad_fn is not None for loss in noted) == 4

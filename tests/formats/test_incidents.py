import collections
import copy
import math

import pytest
import torch
from torch import nn

from pymonitor import replay, track
from pymonitor.formats import incidents
from tests.support import Run, assert_bit_identical, make_batch

Pair = collections.namedtuple("Pair", "x names")


def save(folder, batches):
    run = Run(log_dir=folder)
    for _ in track(batches, run.optimizer, progress=False, save_incidents=True):
        run.step(math.nan)
    run.optimizer.close()
    return sorted(folder.glob("incidents/*"))


def test_first_few_are_saved_small_and_load_with_weights_only(tmp_path):
    everything = torch.zeros(10**6)
    batch = {"view": everything[:4], "array": everything[:2].numpy(), "other": object(), "id": 3}
    paths = save(tmp_path, [batch] * 9)
    assert [path.name for path in paths] == [f"step-{step}.pt" for step in range(5)]
    assert paths[0].stat().st_size < 10_000
    (loaded,) = torch.load(paths[0], weights_only=True)["batches"]
    assert_bit_identical(
        loaded, {"view": torch.zeros(4), "array": torch.zeros(2), "other": None, "id": 3}
    )


def test_cap_in_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(incidents, "MAX_BYTES", 100_000)
    assert len(save(tmp_path, [torch.zeros(10_000)] * 4)) == 2


class Root(nn.Module):
    def forward(self, x):
        return (0 * x).sqrt()


class Logarithm(nn.Module):
    def forward(self, x):
        return x.log()


def mean(model, batch):
    return model(batch.x).mean()


@pytest.mark.parametrize(
    ("middle", "pixel", "loss", "expected"),
    [
        (nn.Tanh(), math.nan, mean, ("0", "input")),
        (Logarithm(), None, mean, ("3.0", "forward")),
        (Root(), None, mean, ("3.0", "backward")),
        (nn.Tanh(), None, lambda *both: mean(*both) / 0, (None, "forward")),
        (nn.Tanh(), None, lambda *both: (0 * mean(*both)).sqrt(), (None, "backward")),
        (nn.Tanh(), None, mean, None),
    ],
)
def test_replay_names_the_first_module_and_leaves_the_model(
    tmp_path, middle, pixel, loss, expected
):
    (path,) = save(tmp_path, [Pair(make_batch(0, pixel), ["a", "b"])])
    model = nn.Sequential(
        *(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Sequential(middle)),
        *(nn.Linear(6, 6), nn.ReLU(inplace=True)),
    )
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    finding = replay(path, model, loss)
    assert (finding and (finding.evidence["module"], finding.evidence["phase"])) == expected
    assert_bit_identical((model.state_dict(), torch.get_rng_state()), before)
    assert all(param.grad is None for param in model.parameters())
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize(
    ("content", "words"),
    [({"format": incidents.FORMAT, "version": 2}, "newer release"), ([1], "not an incident")],
)
def test_other_files_are_refused(tmp_path, content, words):
    torch.save(content, tmp_path / "file")
    with pytest.raises(ValueError, match=words):
        replay(tmp_path / "file", nn.Linear(1, 1), mean)

"""A sample's index is right and says what it indexes, or is not given."""

import dataclasses
import itertools
import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, random_split

from pymonitor import MonitoredOptimizer, diagnose, track
from pymonitor.checks.batch.bad_samples import BadSamples
from pymonitor.checks.batch.helpers.faults import BadStep, Fault
from tests.checks.batch.regression import fit, pairs, shuffled
from tests.support import Run, codes, only, train_step

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker processes|fork)")


def rows(count=96, bad=()):
    data = torch.randn(count, 4)
    data[list(bad)] = math.nan
    return data


def train(*loaders, inputs=lambda batch: batch, accumulate=1, log_dir=None):
    model = nn.Linear(4, 1)
    optimizer = MonitoredOptimizer(torch.optim.Adam(model.parameters()), model, log_dir=log_dir)
    for loader in loaders:
        tracked = track(loader, optimizer, progress=False, save_incidents=bool(log_dir))
        for index, batch in enumerate(tracked, 1):
            (loss := model(inputs(batch)).square().mean()).backward()
            optimizer.observe(loss)
            if index % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
    return optimizer


def named(optimizer, **arguments):
    return only(optimizer.findings(**arguments), "bad_samples")


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_corrupt_samples_are_named_by_dataset_index(tmp_path, options):
    inputs, targets = pairs()
    inputs[17, 3], inputs[201, 0], targets[333] = math.nan, -math.inf, 1e5
    optimizer = fit(shuffled(TensorDataset(inputs, targets), **options), 2, log_dir=tmp_path)
    findings = optimizer.findings(reread=True)
    assert only(findings, "bad_samples").evidence["indices"] == [17, 201, 333]
    assert only(findings, "nonfinite").evidence["input"] == "batch[0]"
    assert "flaky_loader" not in codes(findings)
    optimizer.close()
    assert diagnose(tmp_path) == findings


def test_samples_that_look_fine_are_found_by_recurrence():
    inputs, _ = pairs()
    inputs[[5, 250], 0] = 0

    def root_of_zero(model, x):
        return (model(x) * x[:, :1]).abs().sqrt().mean()

    findings = fit(shuffled(TensorDataset(inputs)), 5, loss_of=root_of_zero).findings()
    assert only(findings, "bad_samples").evidence["indices"] == [5, 250]
    evidence = only(findings, "nonfinite").evidence
    assert (evidence["origin"], evidence["tensor"]) == ("gradient", "weight")


def test_faults_that_are_not_the_datas_blame_no_sample():
    chance = random.Random(0)

    def sometimes_nan(model):
        model.bias.grad *= math.nan if chance.random() < 0.1 else 1

    findings = fit(shuffled(TensorDataset(*pairs())), 10, sometimes_nan).findings()
    assert "bad_samples" not in codes(findings)


@pytest.mark.parametrize(
    ("good_steps", "bad_batches", "expected"),
    [
        (100, [[0, 1, 2, 3], [0, 4, 5, 6], [0, 7, 8, 9]], [[0]]),
        (100, [[0, 1, 2, 3], [0, 4, 5, 6]], []),
        (3, [[0, 1, 2, 3], [0, 4, 5, 6], [0, 7, 8, 9]], []),
        (100, [[0, 1, 2, 3]] * 3, []),
    ],
    ids=["three times", "twice", "when half of all steps are bad", "with its whole batch"],
)
def test_sample_that_recurs_is_named_only_beyond_chance(good_steps, bad_batches, expected):
    loader = DataLoader(rows(), batch_sampler=[[20, 21, 22, 23]] * good_steps + bad_batches)
    run = Run()
    for step, _ in enumerate(track(loader, run.optimizer, progress=False)):
        run.step(loss=1.0 if step < good_steps else math.nan)
    findings = run.optimizer.findings()
    assert [f.evidence["recurring"] for f in findings if f.code == "bad_samples"] == expected


@pytest.mark.parametrize(
    ("did_harm", "severity", "words"), [(True, "warning", "fix or drop"), (False, "info", "rare")]
)
def test_extreme_value_is_a_warning_only_if_it_did_harm(did_harm, severity, words):
    checker, fault = BadSamples(), Fault(5, "batch", 2, 1e3, did_harm, None, [])
    checker.on_bad_step(BadStep(5, [], did_harm, [fault]))
    (finding,) = checker.findings(can_reread=False)
    assert finding.severity == severity
    assert words in finding.message


def test_number_inside_a_dataclass_is_seen_when_its_sample_is_read_again():
    @dataclasses.dataclass
    class Point:
        x: float

    points = [Point(math.nan if index == 21 else 1.0) for index in range(32)]
    loader = DataLoader(points, 4, collate_fn=lambda some: torch.tensor([[p.x] * 4 for p in some]))
    assert named(train(loader), reread=True).evidence["indices"] == [21]


def test_a_spike_points_to_the_sample_that_made_it(tmp_path):
    data = rows(800)
    data[417] = 1e6
    optimizer = train(DataLoader(data, 8), log_dir=tmp_path)
    optimizer.close()
    for findings in (optimizer.findings(), diagnose(tmp_path)):
        assert "index 417 of" in only(findings, "bad_samples").message
        assert "see the bad_samples finding" in only(findings, "loss_spike").message


def test_subsets_and_concatenations_are_followed_down():
    data = rows(200)
    part = random_split(Subset(data, torch.arange(50, 200)), [96, 54])[0]
    data[culprit := 50 + part.indices[70]] = math.nan
    loader = DataLoader(ConcatDataset([rows(16), part]), 8)
    finding = named(train(loader))
    expression = f"loader.dataset.datasets[1].dataset.dataset[{culprit}]"
    assert (finding.evidence["indices"], finding.evidence["underlying"]) == ([86], [expression])
    assert f"86 of the loader's ConcatDataset (that is, {expression})" in finding.message
    assert eval(expression).isnan().all()


def test_subset_that_indexes_in_its_own_way_is_not_followed():
    class Reversed(Subset):
        __getitems__ = None

        def __getitem__(self, index):
            return self.dataset[self.indices[-1 - index]]

    evidence = named(train(DataLoader(Reversed(rows(bad=[0]), range(96)), 8))).evidence
    assert (evidence["indices"], "underlying" in evidence) == ([95], False)


def test_two_data_sets_are_kept_apart():
    finding = named(train(DataLoader(rows(bad=[70]), 8), DataLoader(list(rows(bad=[70])), 8)))
    assert (finding.evidence["indices"], finding.evidence["datasets"]) == (
        [70, 70],
        ["Tensor", "list"],
    )


COLLATES = {
    "sorts": lambda samples: torch.stack(samples[::-1]),
    "drops": lambda samples: torch.stack(samples[1:]),
    "packs": torch.cat,
    "lists": list,
}


@pytest.mark.parametrize("name", COLLATES)
def test_own_collate_function_gives_no_index_until_the_samples_are_read_again(name):
    data = list(torch.randn(48, 4, 4))
    data[41][2, 0] = math.nan
    loader = DataLoader(data, 4, collate_fn=COLLATES[name])
    optimizer = train(loader, inputs=torch.stack if name == "lists" else lambda batch: batch)
    finding = named(optimizer)
    assert finding.evidence["indices"] == []
    assert "1 row held" in finding.message
    assert "drew the indices 40, 41, 42, 43" in finding.message
    evidence = named(optimizer, reread=True).evidence
    assert (evidence["indices"], evidence["positions"]) == ([41], [])


def test_value_that_collating_makes_is_neither_the_datas_nor_a_workers():
    def standardize(samples):
        return (batch := torch.stack(samples)) / batch.std(1, keepdim=True)

    data = rows()
    data[83] = 0
    findings = train(DataLoader(data, 8, num_workers=1, collate_fn=standardize)).findings(
        reread=True
    )
    assert "flaky_loader" not in codes(findings)
    assert "look at the collate function" in only(findings, "bad_samples").message


@pytest.mark.parametrize("through_numpy", [False, True])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_reused_buffer_is_never_read_for_an_earlier_batch(tmp_path, through_numpy, accumulate):
    data, buffer = rows(bad=[83]), torch.empty(8, 4)

    def batches():
        for batch in data.split(8):
            (buffer.numpy() if through_numpy else buffer)[:] = batch
            yield buffer

    optimizer = train(batches(), accumulate=accumulate, log_dir=tmp_path)
    finding = only(optimizer.findings(), "nonfinite")
    # Memory that NumPy has a view of is no longer torch's own, so it is copied in time.
    is_lost = accumulate == 2 and not through_numpy
    assert ("batch_is_gone" in finding.evidence, "input" in finding.evidence) == (
        is_lost,
        not is_lost,
    )
    (path,) = tmp_path.glob("incidents/*")
    expected = data[88 if is_lost else 80 : 80 + 8 * accumulate].split(8)
    torch.testing.assert_close(torch.load(path)["batches"], list(expected), equal_nan=True)


def test_value_that_the_loop_writes_into_its_batch_is_not_the_datas():
    data = rows().abs() + 1
    data[83] = -1
    data[91] = math.nan
    optimizer = train(DataLoader(data, 8), inputs=torch.Tensor.log_)
    assert "bad_samples" not in codes(findings := optimizer.findings())
    assert "changed it in place" in only(findings, "nonfinite").message
    assert named(optimizer, reread=True).evidence["indices"] == [91]


def test_indices_are_those_of_the_moment_they_were_drawn():
    order, data = np.arange(96), rows(bad=[50])
    subset = Subset(data, list(range(96)))

    def epochs():
        for seed in range(3):
            np.random.default_rng(seed).shuffle(order)
            np.random.default_rng(9 + seed).shuffle(subset.indices)
            yield DataLoader(subset, batch_sampler=np.split(order, 12))

    model = nn.Linear(4, 1)
    optimizer = MonitoredOptimizer(torch.optim.Adam(model.parameters()), model)
    for loader in epochs():
        for batch in track(loader, optimizer, progress=False):
            train_step(model, optimizer, batch)
    assert named(optimizer).evidence["underlying"] == ["loader.dataset.dataset[50]"]


def test_data_set_that_sorts_what_it_fetches_gives_no_index_until_it_is_read_again():
    class Sorting(list):
        def __getitems__(self, indices):
            return [self[index] for index in sorted(indices)]

    optimizer = train(DataLoader(Subset(Sorting(rows(bad=[50])), range(96)), 8, shuffle=True))
    assert named(optimizer).evidence["indices"] == []
    assert named(optimizer, reread=True).evidence["indices"] == [50]


def test_batch_that_was_not_checked_is_not_called_clean():
    run, tracked = Run(), Run()
    for _ in track([torch.tensor([complex("nan")])], run.optimizer, progress=False):
        run.step(math.nan)
    loader = DataLoader(rows(bad=[50]), 8)
    for batch, _next in itertools.pairwise(track(loader, tracked.optimizer, progress=False)):
        tracked.step(loss=batch.square().mean().item())
    for findings in (run.optimizer.findings(), tracked.optimizer.findings()):
        assert "inputs_are_clean" not in only(findings, "nonfinite").evidence


@pytest.mark.parametrize(
    "labels",
    [
        torch.tensor([1, 2, -100, 0, 1, 2, 0, 1] * 20),
        torch.tensor([1, 2, 0, 1] * 39 + [1, 255, -100, 1]),
        torch.tensor([0.5, math.nan, 1, 2, 1, 1, 2, 1] * 20),
        torch.tensor([0.5, 1, 2, 1] * 39 + [1, 1, 500, 1]),
    ],
    ids=["ignored", "rarely ignored", "missing", "large but finite"],
)
def test_marks_in_the_labels_are_not_blamed_for_a_nan_from_elsewhere(labels):
    run = Run()
    for step, _ in enumerate(track(DataLoader(labels, 8), run.optimizer, progress=False)):
        run.step(loss=math.nan if step == 19 else 1.0)
    findings = run.optimizer.findings()
    assert "bad_samples" not in codes(findings)
    assert "held no extreme value" in only(findings, "nonfinite").message
    assert "check the inputs" not in only(findings, "nonfinite").message


def test_dead_run_with_sound_inputs_does_not_suspect_the_data(tmp_path):
    with (run := Run(log_dir=tmp_path)).optimizer:
        for step, _ in enumerate(track([rows(8)] * 25, run.optimizer, progress=False)):
            run.step(loss=math.nan if step >= 10 else 1 / (step + 1))
    for findings in (run.optimizer.findings(), diagnose(tmp_path)):
        assert "look at the model and the loss" in only(findings, "dead_run").message

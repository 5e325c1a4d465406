import copy
import math
import pickle

import pytest
import torch
from torch import nn

from pymonitor import MonitoredOptimizer, Policy, TrainingDiverged
from tests.support import assert_bit_identical, loss_on, make_batch, make_norm_model, train_step


class NormRun:
    def __init__(self, model=None, steps=5, **arguments):
        self.model = make_norm_model() if model is None else model
        inner = torch.optim.AdamW(self.model.parameters())
        self.optimizer = MonitoredOptimizer(inner, self.model, **arguments)
        for seed in range(steps):
            self.step(make_batch(seed))

    def step(self, batch):
        train_step(self.model, self.optimizer, batch)
        return self.optimizer.last_step()

    def assert_undone(self, batch):
        before = copy.deepcopy(self.model.state_dict())
        record = self.step(batch)
        assert record.action == "skip"
        assert_bit_identical(self.model.state_dict(), before)
        return record

    def assert_restored_but_applied(self, batch):
        buffers = copy.deepcopy(dict(self.model.named_buffers()))
        weight = self.model[0].weight.detach().clone()
        record = self.step(batch)
        assert (record.action, record.reason) == ("apply", "running_stats")
        assert_bit_identical(dict(self.model.named_buffers()), buffers)
        assert not torch.equal(self.model[0].weight, weight)


@pytest.mark.parametrize("steps", [0, 5])
@pytest.mark.parametrize(
    ("pixel", "reason", "policy"),
    [
        (math.nan, "nonfinite_loss", Policy()),
        (1e30, "running_stats", Policy()),
        (1e6, "running_stats", Policy(on_spike="skip")),
        (1e6, "running_stats", Policy(max_norm="auto")),
    ],
)
def test_corrupt_batch_is_undone_counter_and_all(steps, pixel, reason, policy):
    run = NormRun(steps=steps, policy=policy)
    record = run.assert_undone(make_batch(9, pixel))
    assert (record.reason, record.layer) == (reason, "1")
    assert run.step(make_batch(10)).action != "skip"


@pytest.mark.parametrize("steps", [0, 5])
def test_finite_jump_is_restored_and_its_step_applied(steps, caplog):
    run = NormRun(steps=steps)
    run.assert_restored_but_applied(make_batch(9, 1e6))
    assert run.optimizer.close()
    assert "the running statistics of 1 jumped, and were restored" in caplog.text


@pytest.mark.parametrize(("period", "is_accepted"), [(2, True), (4, True), (8, False)])
def test_second_source_is_never_skipped_and_joins_the_statistics_if_frequent(period, is_accepted):
    run = NormRun()
    scales = [255 if step % period == 0 else 1 for step in range(200)]
    records = [run.step(make_batch(step, scale=scale)) for step, scale in enumerate(scales)]
    assert {record.action for record in records} == {"apply"}
    assert (run.model[1].running_var.mean() > 100) == is_accepted


def test_skip_for_any_reason_restores_them():
    run = NormRun()
    run.model[3].bias.register_hook(lambda gradient: gradient * math.nan)
    assert run.assert_undone(make_batch(9)).reason == "nonfinite_grad"


def test_other_buffers_are_left_alone():
    model = make_norm_model()
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    run = NormRun(model)
    assert run.optimizer.summary()["skipped"] == 0
    model.mask[0] = 7
    run.step(make_batch(9, math.nan))
    assert model.mask[0] == 7


@pytest.mark.parametrize("assign", [False, True])
def test_statistics_loaded_after_wrapping_are_never_rolled_back(assign):
    run = NormRun()
    state = {"running_mean": torch.full((6,), 500.0), "running_var": torch.full((6,), 9e4)}
    run.model[1].load_state_dict(state, strict=False, assign=assign)
    run.assert_undone(make_batch(9, math.nan))
    assert run.model[1].running_mean[0] == 500
    assert run.step(make_batch(10)).action != "skip"


def test_protection_survives_a_change_of_dtype():
    run = NormRun(steps=0)
    run.model.double()
    run.step(make_batch(0).double())
    run.assert_undone(make_batch(9, math.nan).double())


def test_two_wrappers_that_share_a_layer_do_not_undo_each_other():
    first = NormRun()
    second = NormRun(first.model, steps=3)
    first.assert_undone(make_batch(9, math.nan))
    first.step(make_batch(10))
    second.assert_undone(make_batch(11, math.nan))


def test_restore_does_not_break_a_pending_backward():
    run = NormRun()
    pending = loss_on(run.model, make_batch(8))
    run.step(make_batch(9, math.nan))
    run.optimizer.zero_grad()
    pending.backward()
    assert run.model[0].weight.grad.isfinite().all()


@pytest.mark.parametrize("policy", [Policy(max_norm="auto"), Policy(on_spike="skip")])
def test_lasting_change_costs_at_most_20_skips(policy):
    run = NormRun(steps=50, policy=policy)
    records = [run.step(make_batch(seed, scale=1000)) for seed in range(100)]
    assert 0 < sum(record.action == "skip" for record in records) <= 20
    run.assert_undone(make_batch(9, 1e9, scale=1000))


def test_lasting_change_is_restored_ten_times_by_default():
    run = NormRun(steps=50)
    records = [run.step(make_batch(seed, scale=1000)) for seed in range(100)]
    assert sum(record.reason == "running_stats" for record in records) == 10
    run.assert_restored_but_applied(make_batch(9, 1e9, scale=1000))


def test_when_spikes_are_only_logged_only_nonfinite_statistics_skip():
    run = NormRun(policy=Policy(on_spike="log"))
    assert run.step(make_batch(9, 1e6)).action == "apply"
    assert run.assert_undone(make_batch(10, 1e30)).reason == "running_stats"


def test_raise_names_the_layer():
    run = NormRun(policy=Policy(on_nonfinite="raise"))
    with pytest.raises(TrainingDiverged, match="running statistics in 1"):
        run.step(make_batch(9, 1e30))


@pytest.mark.parametrize(
    "make_layer",
    [
        nn.LazyBatchNorm1d,
        lambda: nn.SyncBatchNorm(6),
        lambda: nn.Sequential(
            nn.Unflatten(1, (2, 3)), nn.InstanceNorm1d(2, track_running_stats=True), nn.Flatten()
        ),
    ],
)
def test_other_kinds_of_layer(make_layer):
    model = make_norm_model()
    model[1] = make_layer()
    NormRun(model).assert_restored_but_applied(make_batch(9, 1e6))


def test_layer_without_statistics_is_passed_over():
    model = make_norm_model()
    model[1] = nn.BatchNorm1d(6, track_running_stats=False)
    assert NormRun(model).step(make_batch(9, 1e6)).layer is None


def test_pickled_model_does_not_need_pymonitor():
    model = NormRun().model
    pickled = pickle.dumps(model)
    assert b"pymonitor" not in pickled
    pickle.loads(pickled).load_state_dict(model.state_dict())

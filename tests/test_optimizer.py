"""The wrapper's own members: losses, metrics, closures, summaries and bad arguments."""

import gc
import math
import statistics
import weakref

import pytest
import torch

from pymonitor import MonitoredOptimizer
from tests.support import Run, assert_bit_identical, make_model


def test_summary_counts_steps_and_covers_finite_losses():
    run = Run().settle(30)
    run.step(norm=1e4, loss=4.0)
    run.step(loss=math.nan)
    run.step(loss=None)
    losses = [1.0] * 30 + [4.0]
    assert run.optimizer.summary() == pytest.approx(
        {
            **{"steps": 33, "applied": 31, "clipped": 1, "skipped": 1, "dropped": 0},
            "rewinds": 0,
            **{"loss_mean": statistics.fmean(losses), "loss_std": statistics.stdev(losses)},
            **{"loss_min": 1, "loss_max": 4, "loss_ema": statistics.fmean(losses)},
        }
    )


def test_before_the_first_step():
    optimizer = Run().optimizer
    assert optimizer.last_step() is None
    assert (optimizer.summary()["steps"], optimizer.summary()["loss_mean"]) == (0, None)
    assert optimizer.sync_free


def test_accumulation_gives_one_verdict_over_all_micro_batches():
    run = Run()
    loss = torch.tensor(0.25)
    for _ in range(3):
        run.optimizer.observe(loss, tokens=torch.tensor(10))
        loss += 1
    record = run.step(loss=None)
    assert (record.step, record.loss, record.tokens) == (0, 0.25 + 1.25 + 2.25, 30)
    assert (run.step(loss=None).loss, run.optimizer.last_step().tokens) == (None, None)
    run.optimizer.observe(math.nan)
    run.optimizer.observe(1.0)
    assert run.step(loss=None).reason == "nonfinite_loss"


def test_loss_given_to_step_replaces_those_observed():
    run = Run()
    run.optimizer.observe(5.0)
    assert run.step(loss=torch.tensor([2.0])).loss == 2
    assert run.step(loss=None).loss is None


def test_loss_is_not_kept():
    run = Run()
    loss = run.model(torch.ones(5)).sum()
    reference = weakref.ref(loss)
    run.optimizer.observe(loss)
    run.optimizer.log({"loss": loss})
    del loss
    gc.collect()
    assert reference() is None


def test_metrics_belong_to_the_coming_step_alone():
    run = Run()
    run.optimizer.log({"a": 1, "b": torch.tensor(True)})
    run.optimizer.log({"a": 2.5})
    assert run.step().metrics == {"a": 2.5, "b": 1}
    assert run.step().metrics == {}


@pytest.mark.parametrize("factor", [1.0, math.nan])
def test_closure_runs_once_with_gradients_on_and_its_result_is_returned(factor):
    run, results = Run(), []

    def closure():
        results.append(run.model(torch.ones(5)).sum() * factor)
        results[-1].backward()
        return results[-1]

    with torch.no_grad():
        returned = run.optimizer.step(closure)
    assert [id(result) for result in results] == [id(returned)]
    record = run.optimizer.last_step()
    assert record.loss == pytest.approx(returned.item(), nan_ok=True)
    assert (record.action == "skip") == math.isnan(factor)


def test_closure_may_return_anything():
    run = Run()
    assert run.optimizer.step(lambda: {"loss": 1}) == {"loss": 1}
    assert run.optimizer.last_step().loss is None


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda o: o.step(loss=torch.ones(2)), ValueError, r"single number.*shape \(2,\)"),
        (lambda o: o.step(loss=torch.tensor(1)), TypeError, "floating-point"),
        (lambda o: o.step(loss=torch.tensor(1j)), TypeError, "floating-point"),
        (lambda o: o.step(loss=torch.ones((), device="meta")), ValueError, "meta device"),
        (lambda o: o.step(loss="1.0"), TypeError, "not str"),
        (lambda o: o.step(torch.tensor(1.0)), TypeError, r"step\(loss=loss\)"),
        (lambda o: o.observe(1.0, tokens="many"), TypeError, "tokens must be"),
        (lambda o: o.observe(None, tokens=3), TypeError, "not NoneType"),
        (lambda o: o.log({"fine": 1, "bad": torch.ones(2)}), ValueError, "the metric 'bad'"),
        (lambda o: o.log({1: 1}), TypeError, "name must be a string"),
        (lambda o: o.log([1]), TypeError, "must map names to numbers"),
    ],
)
def test_bad_call_changes_nothing(call, error, words):
    run = Run().settle(2)
    run.optimizer.observe(3.0)
    before = run.snapshot()
    with pytest.raises(error, match=words):
        call(run.optimizer)
    assert_bit_identical(run.snapshot(), before)
    record = run.step(loss=None)
    assert (record.step, record.loss, record.metrics, record.tokens) == (2, 3, {}, None)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"optimizer": "adam"}, TypeError, "Optimizer instance, not str"),
        ({"optimizer": torch.optim.Adam}, TypeError, "not the class Adam"),
        ({"model": [1]}, TypeError, "model must be"),
        ({"policy": {"max_norm": 1}}, TypeError, "policy must be"),
        ({"sinks": print}, TypeError, "list of callables"),
        ({"sinks": [1]}, TypeError, "list of callables"),
        ({"log_dir": 3}, TypeError, "log_dir must be a path"),
        ({"log_dir": "s3://bucket/run"}, ValueError, "local folder"),
        ({"name": "../elsewhere"}, ValueError, "subfolder of log_dir"),
        ({"name": "/elsewhere"}, ValueError, "subfolder of log_dir"),
    ],
)
def test_bad_argument_is_named(arguments, error, words):
    with pytest.raises(error, match=words):
        MonitoredOptimizer(**{"optimizer": torch.optim.SGD(make_model().parameters()), **arguments})


def test_lbfgs_is_refused_with_the_reason():
    with pytest.raises(TypeError, match=r"LBFGS cannot be guarded.*closure many times"):
        Run(torch.optim.LBFGS)


def test_wrapping_twice_is_refused():
    with pytest.raises(TypeError, match="already monitored"):
        MonitoredOptimizer(Run().optimizer)


def test_adam_on_float16_parameters_warns():
    with pytest.warns(RuntimeWarning, match="float16 parameters") as caught:
        Run(model=make_model(torch.float16))
    assert caught[0].filename.endswith("support.py")


def test_unreadable_gradient_is_named_before_anything_changes():
    run = Run().settle(2)
    before = run.snapshot()
    run.model[2].bias.grad.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"the gradient of 2\.bias has no memory"):
        run.optimizer.step()
    assert_bit_identical(run.snapshot(), before)
    assert run.optimizer.summary()["steps"] == 2

"""Whatever cannot stay on the device still works, and says so once."""

import copy
import functools
import math
import sys
from unittest import mock

import pytest
import torch
from torch import nn, optim

from pymonitor import MonitoredOptimizer, Policy, _native, grad_stats
from pymonitor.backends import scalars as device_scalars
from pymonitor.backends import self_check
from tests.device.script import ScriptedRun, assert_same_result
from tests.support import assert_bit_identical
from tests.tensor_cases import REAL_DTYPES, assert_matches_reference, extremes


class OwnStep(optim.AdamW):
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            param.data -= 0.01 * param.grad


def with_hook(params):
    optimizer = optim.AdamW(params)
    optimizer.register_step_post_hook(lambda *_: torch._foreach_mul_([params[0].data], 0.99))
    return optimizer


def with_patched_step(params):
    optimizer = optim.SGD(params)
    optimizer.step = functools.wraps(optimizer.step)(lambda: params[0].data.sub_(params[0].grad))
    return optimizer


def waits_in(caplog):
    return [message for message in caplog.messages if "waits for the device" in message]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (optim.RMSprop, "RMSprop cannot skip a step on the device"),
        (OwnStep, "OwnStep cannot skip"),
        (functools.partial(optim.AdamW, foreach=True), "was given foreach="),
        (functools.partial(optim.SGD, fused=False), "fused=False"),
        (with_hook, "step hooks"),
        (with_patched_step, "has been replaced"),
    ],
)
def test_other_optimizers_give_the_same_result_with_one_warning(card, make, words, caplog):
    expected = ScriptedRun("cpu", make).play().result()
    run = ScriptedRun(card.device, make)
    assert not run.optimizer.sync_free
    assert_same_result(run.play().result(), expected)
    assert not run.optimizer.sync_free
    (warning,) = waits_in(caplog)
    assert words in warning


@pytest.mark.emulator_only
def test_such_a_step_takes_exactly_one_read(card):
    run = ScriptedRun(card.device, OwnStep)
    before = card.emulator.reads
    run.play(stop=20)
    assert card.emulator.reads - before == 20


def test_sgd_with_dampening_waits_only_until_its_first_update(card):
    make = functools.partial(optim.SGD, momentum=0.9, dampening=0.5)
    expected = ScriptedRun("cpu", make).play().result()
    run = ScriptedRun(card.device, make).play(stop=2)
    assert not run.optimizer.sync_free
    with card.no_reads():
        run.play(2)
    assert_same_result(run.result(), expected)


def test_scheduler_on_the_inner_optimizer_keeps_it_sync_free(card):
    run = ScriptedRun(card.device)
    scheduler = optim.lr_scheduler.StepLR(run.inner, 1)
    with card.no_reads():
        run.step(0)
        scheduler.step()
    assert run.optimizer.sync_free


def sparse(device):
    param = nn.Parameter(torch.ones(4, 3, device=device))
    return param, torch.ones(4, 3, device=device).to_sparse(1)


def complex_valued(device):
    return nn.Parameter(torch.ones(4, device=device) * 1j), torch.ones(4, device=device) * 2j


def transposed(device):
    return nn.Parameter(torch.ones(4, 3, device=device)), torch.arange(12.0, device=device).view(
        3, 4
    ).t()


def sliced(device):
    return nn.Parameter(torch.ones(8, device=device)[::2]), torch.arange(8.0, device=device)[::2]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (sparse, "sparse"),
        (complex_valued, "complex64"),
        (transposed, "memory format"),
        (sliced, "gaps"),
    ],
)
def test_gradient_that_fused_kernels_get_wrong_is_stepped_as_the_user_chose(
    card, make, words, caplog
):
    (bare, bare.grad), (param, param.grad) = make(card.device), make(card.device)
    optim.SGD([bare], lr=0.1).step()
    optimizer = MonitoredOptimizer(optim.SGD([param], lr=0.1), policy=Policy(on_spike="log"))
    optimizer.step()
    assert_bit_identical(param, bare)
    assert not optimizer.sync_free
    assert words in waits_in(caplog)[0]


def test_layout_is_checked_on_every_step(card):
    def play(device):
        run, modes = ScriptedRun(device), []
        for index in range(1, 7):
            if index == 3:
                gradients = run.inputs[index][0]
                gradients[0] = gradients[0].t().contiguous().t()
            if index == 5:
                state = run.inner.state[run.params[0]]
                state["exp_avg"] = state["exp_avg"].t().contiguous().t()
            run.step(index)
            modes.append(run.optimizer.sync_free)
        return run.result(), modes

    expected, _ = play("cpu")
    actual, modes = play(card.device)
    assert modes == [True, True, False, True, False, False]
    assert_same_result(actual, expected)


def test_parameter_whose_first_gradient_comes_late(card):
    def play(device):
        run = ScriptedRun(device, functools.partial(optim.SGD, momentum=0.9))
        run.params[0].grad = torch.ones_like(run.params[0])
        run.optimizer.step()
        return run.play(1, 4).result()

    expected = play("cpu")
    assert_same_result(play(card.device), expected)


def test_checkpoint_keeps_the_users_flags_and_moves_between_bare_and_wrapped(card):
    expected = ScriptedRun("cpu").play(stop=9).result()["tensors"]
    run = ScriptedRun(card.device).play(stop=5)
    saved = copy.deepcopy(run.optimizer.state_dict())
    assert (saved["param_groups"][0]["fused"], saved["param_groups"][0]["foreach"]) == (
        None,
        None,
    )
    assert all(state["step"].is_cpu for state in saved["state"].values())
    assert not hasattr(run.inner, "found_inf")
    bare = optim.AdamW(run.params)
    bare.load_state_dict(saved)
    run.optimizer.load_state_dict(bare.state_dict())
    with card.no_reads():
        run.play(5, 9)
    torch.testing.assert_close(run.result()["tensors"], expected, check_device=False)


def test_torch_operators_give_the_same_verdicts(card, monkeypatch, caplog):
    expected = ScriptedRun("cpu").play().result()
    monkeypatch.setitem(self_check._obstacles, card.device, "of a test")
    run = ScriptedRun(card.device)
    assert_same_result(run.play().result(), expected)
    stats = grad_stats(torch.tensor([3, 4, math.inf], device=card.device).split(2))
    monkeypatch.undo()
    assert (stats.norms.tolist(), stats.nonfinite.tolist()) == ([5, math.inf], [0, 1])
    assert not run.optimizer.sync_free
    assert "because of a test" in waits_in(caplog)[0]


@pytest.mark.parametrize("dtype", REAL_DTYPES)
def test_torch_operators_measure_as_exactly(card, monkeypatch, dtype):
    monkeypatch.setitem(self_check._obstacles, card.device, "of a test")
    full = [torch.full((99,), value, dtype=dtype) for value in (0.1, *extremes(dtype))]
    tensors = [tensor.to(card.device) for tensor in (*full, torch.randn(999, dtype=dtype))]
    stats = grad_stats(tensors)
    assert_matches_reference(stats.norms.tolist(), stats.nonfinite.tolist(), tensors)


def test_torch_operators_stack_one_dtype_at_a_time(card):
    """With mixed dtypes, CUDA copies each input in a launch of its own."""
    dtypes = [torch.float64, *[torch.float32] * 9, torch.float64]
    scalars = [torch.full((), n, dtype=dtype, device=card.device) for n, dtype in enumerate(dtypes)]
    with mock.patch.object(torch, "stack", wraps=torch.stack) as stack:
        assert device_scalars.read_scalars([*scalars, 11.0]) == list(range(12))
    assert [len({s.dtype for s in call.args[0]}) for call in stack.call_args_list] == [1, 1]


@pytest.mark.emulator_only
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (
            "driver",
            "too old for that: it supports CUDA 12.4. Update the driver, or install a CUDA 12",
        ),
        ("launch", "do not run on cuda:1"),
        ("launch", "To rebuild them, run `PYMONITOR_CUDA=1 "),
        ("toolkit", "The build found that a cause. A cure, then run `PYMONITOR_CUDA=1 "),
        ("answer", "failed their self-check"),
        ("build", "without CUDA: a cause. A cure, then run `PYMONITOR_CUDA=1 "),
    ],
)
def test_kernels_that_cannot_be_trusted_are_not_used(card, monkeypatch, caplog, fault, words):
    expected = ScriptedRun("cpu").play().result()
    real = _native.measure_on_device
    if fault == "answer":
        monkeypatch.setattr(_native, "measure_on_device", lambda *a: (real(*a), a[2][0].add_(1e-3)))
    if fault == "build":
        monkeypatch.setattr(_native, "CUDA_VERSION", None)
    if fault in ("build", "toolkit"):
        monkeypatch.setattr(_native, "CUDA_PROBLEM", "a cause. A cure, then {build again}")
    if fault in ("launch", "toolkit"):
        card.emulator.fails_at = 3
    card.emulator.simt.simt_set_driver_version(12040 if fault == "driver" else 13000)
    try:
        assert_same_result(ScriptedRun(card.device).play().result(), expected)
        ScriptedRun(card.device).play(stop=1)
        grad_stats(torch.ones(1, device=card.device))
    finally:
        card.emulator.simt.simt_set_driver_version(13000)
    (warning,) = waits_in(caplog)
    assert words in warning


def test_adagrad_waits_under_a_torch_that_refuses_to_fuse_it(card, monkeypatch, caplog):
    expected = ScriptedRun("cpu", optim.Adagrad).play().result()
    if torch.__version__ >= "2.12":
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.11.0+cu130"))
        adagrad = sys.modules["torch.optim.adagrad"]
        check = functools.partial(adagrad._device_dtype_check_for_fused, cuda_unsupported=True)
        monkeypatch.setattr(adagrad, "_device_dtype_check_for_fused", check)
    assert_same_result(ScriptedRun(card.device, optim.Adagrad).play().result(), expected)
    assert "Upgrade to 2.12" in waits_in(caplog)[0]


def test_model_moved_to_the_device_after_wrapping(card):
    model = nn.Linear(3, 3)
    optimizer = MonitoredOptimizer(optim.SGD(model.parameters()), model)
    for device in ("cpu", card.device, "cpu"):
        model.to(device)(torch.ones(3, device=device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        assert optimizer.sync_free
    assert optimizer.summary()["applied"] == 3


def test_gradients_on_two_devices(card):
    params = [nn.Parameter(torch.ones(1, device=device)) for device in ("cpu", card.device)]
    for param, value in zip(params, (3, 4), strict=True):
        param.grad = torch.full_like(param, value)
    optimizer = MonitoredOptimizer(
        optim.SGD(params, lr=1), policy=Policy(max_norm=1, on_spike="log")
    )
    optimizer.step()
    assert [param.item() for param in params] == pytest.approx([0.4, 0.2], rel=1e-5)
    assert not optimizer.sync_free

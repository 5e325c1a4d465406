import io
import math
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pymonitor import LossStats, grad_stats
from tests.support import assert_bit_identical


def measure_and_count(tensors: list[torch.Tensor], state: torch.Tensor, loss: torch.Tensor):
    torch.ops.pymonitor.update_loss_stats(state, loss)
    return torch.ops.pymonitor.grad_stats(tensors)


def assert_works_like_eager(function):
    tensors = [torch.tensor([3.0, 4.0]), torch.tensor([math.inf, 1.0], dtype=torch.bfloat16)]
    stats = LossStats()
    for loss in (1.0, 3.0):
        norms, nonfinite = function(tensors, stats.state, torch.tensor(loss))
    assert (norms.tolist(), nonfinite.tolist()) == ([5, math.inf], [0, 1])
    assert (stats.summary()["count"], stats.summary()["loss_mean"]) == (2, 2)


def test_ops_work_in_a_saved_script():
    saved = io.BytesIO()
    torch.jit.save(torch.jit.script(measure_and_count), saved)
    assert_works_like_eager(torch.jit.load(io.BytesIO(saved.getvalue())))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_ops_compile_as_a_full_graph(backend):
    assert_works_like_eager(torch.compile(measure_and_count, fullgraph=True, backend=backend))


def test_functions_compile_as_a_full_graph():
    stats = LossStats()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def total(x):
        stats.update(x.sum())
        return grad_stats([x * 3, x * 4]).total_norm

    assert total(torch.ones(1)).item() == 5
    assert stats.summary()["loss_max"] == 1


# opcheck in torch 2.14 looks at the .grad of its own copies.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_ops_pass_opcheck():
    tensors = [torch.randn(3, 4), torch.randn(5, dtype=torch.bfloat16, requires_grad=True)]
    results = [
        torch.library.opcheck(torch.ops.pymonitor.grad_stats, ([t.detach() for t in tensors],)),
        torch.library.opcheck(torch.ops.pymonitor.grad_stats, (tensors,)),
        torch.library.opcheck(
            torch.ops.pymonitor.update_loss_stats, (LossStats().state, torch.tensor(2.0))
        ),
    ]
    assert {outcome for result in results for outcome in result.values()} == {"SUCCESS"}


def test_result_types_and_any_iterable():
    stats = grad_stats(torch.full((4,), value, requires_grad=True) for value in (1.5, 2.0))
    assert_bit_identical(stats.norms, torch.tensor([3.0, 4.0], dtype=torch.float64))
    assert_bit_identical(stats.nonfinite, torch.tensor([0, 0]))
    assert_bit_identical(stats.total_norm, torch.tensor(5.0, dtype=torch.float64))
    assert grad_stats([]).total_norm.item() == 0


def freed(offset):
    tensor = torch.ones(100)[offset:]
    tensor.untyped_storage().resize_(0)
    return tensor


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: torch.ones(3, dtype=torch.int64), TypeError, "has dtype torch.int64"),
        (lambda: torch.ones(3, dtype=torch.bool), TypeError, "has dtype torch.bool"),
        (lambda: torch.ones(3).to(torch.float8_e5m2), TypeError, "has dtype torch.float8_e5m2"),
        (lambda: torch.ones(3, device="meta"), ValueError, "is on the meta device"),
        (lambda: freed(0), ValueError, "has no memory"),
        (lambda: freed(10), ValueError, "has no memory"),
        (lambda: torch._efficientzerotensor(3), ValueError, "has no memory"),
        (lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (3,)), ValueError, "has no memory"),
        (lambda: None, TypeError, "is None"),
        (lambda: 1.0, TypeError, "must be a tensor, not float"),
    ],
)
def test_bad_tensor_is_named(make, error, words):
    with pytest.raises(error, match=f"tensor 1 {words}"):
        grad_stats([torch.ones(1), make()])


@given(st.lists(st.floats(-1e30, 1e30) | st.sampled_from([math.nan, math.inf]), max_size=40))
def test_loss_statistics_cover_exactly_the_finite_losses(losses):
    stats = LossStats()
    for loss in losses:
        stats.update(loss)
    finite = list(filter(math.isfinite, losses))
    mean = statistics.fmean(finite) if finite else None
    expected = {
        "count": len(finite),
        "loss_mean": mean,
        "loss_std": statistics.stdev(finite) if len(finite) > 1 else None,
        "loss_min": min(finite, default=None),
        "loss_max": max(finite, default=None),
        "loss_ema": mean,
    }
    rounding = 1e-12 * max([1e-100, *map(abs, finite)])
    assert stats.summary() == pytest.approx(expected, abs=rounding)


def test_spread_survives_a_large_mean_and_the_ema_forgets():
    stats = LossStats()
    for step in range(1000):
        stats.update(1e9 + (step >= 500))
    assert stats.summary()["loss_std"] == pytest.approx(0.5 * math.sqrt(1000 / 999), rel=1e-5)
    assert stats.summary()["loss_ema"] - 1e9 == pytest.approx(1 - 0.98**500, abs=1e-5)


@pytest.mark.parametrize("state", [torch.zeros(2, dtype=torch.int64), torch.zeros(6)])
def test_foreign_state_is_refused(state):
    with pytest.raises(ValueError, match="LossStats"):
        torch.ops.pymonitor.update_loss_stats(state, torch.tensor(1.0))

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pymonitor import _native
from pymonitor.backends import torch_ops
from tests import tensor_cases
from tests.tensor_cases import REAL_DTYPES, assert_matches_reference, extremes


@given(st.lists(tensor_cases.tensors(longest=5000), max_size=5))
def test_any_mixture_matches_float64(tensors):
    norms, counts, _ = torch_ops.measure(tensors)
    assert_matches_reference(norms, counts, tensors)


@pytest.mark.parametrize("dtype", REAL_DTYPES)
def test_extremes_on_a_device_with_no_float64(dtype, monkeypatch):
    monkeypatch.setattr(torch_ops, "widest_float", lambda device: torch.float32)
    monkeypatch.setattr(
        torch_ops,
        "_sum_dtype",
        lambda device, _: dtype if dtype.itemsize == 8 else torch.float32,
    )
    tensors = [torch.full((16,), value, dtype=dtype) for value in [0, *extremes(dtype)]]
    norms, counts, _ = torch_ops.measure(tensors)
    assert_matches_reference(norms, counts, tensors)


def test_absent_gradients_and_scalars_keep_their_places():
    result = torch_ops.measure([None, torch.ones(4)], [1.5, torch.tensor(2.5)])
    assert result == ([0, 2], [_native.ABSENT, 0], [1.5, 2.5])

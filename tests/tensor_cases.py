"""Awkward tensors and the float64 reference, for every back end that measures."""

import math

import pytest
import torch
from hypothesis import strategies as st

REAL_DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
DTYPES = [*REAL_DTYPES, torch.complex64, torch.complex128]

# Each takes a flat tensor of 2,520 elements or more.
LAYOUTS = {
    "contiguous": lambda flat: flat,
    "empty": lambda flat: flat[:0].view(0, 3),
    "0-dim": lambda flat: flat[3],
    "unaligned": lambda flat: flat[1:],
    "transposed": lambda flat: flat[:2520].view(40, 63).t(),
    "channels_last": lambda flat: flat[:2520].view(5, 7, 8, 9).permute(0, 3, 1, 2),
    "every third": lambda flat: flat[::3],
    "columns": lambda flat: flat[:2520].view(40, 63)[:, 5:22],
    "gaps in 3 dims": lambda flat: flat[:2520].view(5, 7, 8, 9)[::2, 1:, ::3, :4].transpose(0, 2),
    "expanded": lambda flat: flat[:9].expand(11, 9),
    "overlapping": lambda flat: flat[:100].unfold(0, 10, 3),
}


def reference(tensor):
    exact = tensor.detach().cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)
    exact = exact.to_dense().resolve_conj()
    parts = torch.view_as_real(exact) if exact.is_complex() else exact
    return math.sqrt(parts.square().sum()), int((~exact.isfinite()).sum())


def assert_matches_reference(norms, counts, tensors):
    expected = [reference(tensor) for tensor in tensors]
    assert list(counts) == [count for _, count in expected]
    assert list(norms) == pytest.approx([n for n, _ in expected], rel=1e-6, abs=0, nan_ok=True)


def extremes(dtype):
    """Magnitudes from the smallest subnormal number to the largest, within float32's range."""
    limits = torch.finfo(torch.float32 if dtype.itemsize > 2 else dtype)
    inner = [1e-30, 1e-22, 1e-19, 1e19, 1e20, 1e30] if limits.max > 1e30 else [5000.0]
    return [limits.tiny * limits.eps, limits.tiny, *inner, limits.max]


@st.composite
def tensors(draw, device="cpu", longest=70_000):
    dtype = draw(st.sampled_from(DTYPES))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    length = draw(st.integers(2520, longest))
    wide = torch.complex128 if dtype.is_complex else torch.float64
    exponent = draw(st.integers(-7, 3) if dtype == torch.float16 else st.integers(-42, 37))
    flat = (torch.randn(length, generator=generator, dtype=wide) * 10.0**exponent).to(dtype)
    for bad in draw(st.lists(st.sampled_from([math.nan, math.inf, -math.inf]), max_size=2)):
        flat[draw(st.integers(0, length - 1))] = bad
    if draw(st.booleans()):
        start = draw(st.integers(0, 17))
        return flat.to(device)[start : start + draw(st.integers(0, length))]
    return LAYOUTS[draw(st.sampled_from(sorted(LAYOUTS)))](flat.to(device))

"""How far apart two runs' tensors are, and how far rounding alone takes them."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pymonitor.diff.reading import Model, State, Step, Tensors
from pymonitor.formats.fingerprints import WEIGHTS


class Tolerance(NamedTuple):
    """The largest gaps that rounding makes in one step, from equal weights.

    They were set on small models on a CPU. A deep model on a GPU may round more.
    """

    norm: float
    # Wider, since it shows in full what a norm averages out, such as one ReLU that tips over.
    signed_sum: float


_TEN_BITS = Tolerance(2e-3, 2e-2)
# By the arithmetic of the forward pass, from the coarsest.
GRADIENTS = {
    "bfloat16": Tolerance(5e-3, 4e-2),
    "float16": _TEN_BITS,
    "tf32": _TEN_BITS,
    "float32": Tolerance(3e-5, 3e-3),
}
# Those are for two layers of a transformer, and the errors of more add up as a square root.
_TENSORS_MEASURED = 30
# Two runs in one arithmetic round most values alike. Two in different ones round none alike.
_FOR_OTHER_ARITHMETIC = 6
# By the weights' dtype. An optimizer's kernels differ in how they round 1 - beta, by up to 5e-5.
_WEIGHTS_IN_32_BITS, _STATE_IN_32_BITS, _IN_16_BITS = 3e-5, 3e-4, 3e-2
# A gap is a share of the tensor's norm plus this much of the norm of them all. Otherwise a tensor
# whose gradient is nothing but rounding, as that of a bias before a BatchNorm is, would lead.
_SHARE_OF_ALL = 0.1


class Gaps(NamedTuple):
    """For each tensor, as shares of its size."""

    norms: NDArray[np.float64]
    signed_sums: NDArray[np.float64]

    @property
    def each(self) -> NDArray[np.float64]:
        return np.maximum(self.norms, self.signed_sums)

    @property
    def largest(self) -> float:
        return float(self.each.max(initial=0))

    def over(self, tolerance: Tolerance) -> float:
        """More than 1 is more than rounding."""
        worst = self.norms.max(initial=0), self.signed_sums.max(initial=0)
        return float(max(worst[0] / tolerance.norm, worst[1] / tolerance.signed_sum))


class Matching(NamedTuple):
    """The parameters that two models share, by their rows in each.

    Attributes:
        is_laid_out_alike: Whether their signed sums can be compared.
        is_held_alike: Whether the first ranks hold the same share of each.
        others: The names of those that one lacks, or has in another shape.
    """

    rows_a: NDArray[np.intp]
    rows_b: NDArray[np.intp]
    names: list[str]
    is_laid_out_alike: NDArray[np.bool_]
    is_held_alike: NDArray[np.bool_]
    others: list[str]
    has_16_bit_weights: bool
    has_other_dtypes: bool


def gradient_tolerance(precision: str, tensors: int, is_same_arithmetic: bool) -> Tolerance:
    factor = max(1, tensors / _TENSORS_MEASURED) ** 0.5 * (
        1 if is_same_arithmetic else _FOR_OTHER_ARITHMETIC
    )
    return Tolerance(*(factor * each for each in GRADIENTS[precision]))


@functools.lru_cache(maxsize=8)
def match(a: Model, b: Model) -> Matching:
    """By name, or by position if only the names differ, as they do after a layer is put in."""
    rows = {(p.name, p.shape): row for row, p in enumerate(b.parameters)}
    found = (rows.get((p.name, p.shape)) for p in a.parameters)
    pairs = [(row, other) for row, other in enumerate(found) if other is not None]
    if len(pairs) < len(rows) and [p.shape for p in a.parameters] == [
        p.shape for p in b.parameters
    ]:
        pairs = [(row, row) for row in range(len(b.parameters))]
    rows_a, rows_b = np.array(pairs, np.intp).reshape(-1, 2).T
    both = [(a.parameters[row], b.parameters[other]) for row, other in pairs]
    unmatched = [
        model.parameters[row].name
        for model, matched in ((a, rows_a), (b, rows_b))
        for row in np.setdiff1d(np.arange(len(model.parameters)), matched)
    ]
    is_alike = np.array([p.layout == q.layout != "sparse" for p, q in both], bool)
    is_whole = np.array(["shards" not in p.layout + q.layout for p, q in both], bool)
    return Matching(
        rows_a,
        rows_b,
        [p.name for p, _ in both],
        is_alike,
        is_alike | is_whole,
        list(dict.fromkeys(unmatched)),
        any(p.dtype in ("float16", "bfloat16") for pair in both for p in pair),
        any(p.dtype != q.dtype for p, q in both),
    )


def of_gradients(a: Step, b: Step, factor: float = 1.0) -> Gaps:
    """Of all as one, on a step that was thinned. Those of `b` are divided by `factor` first."""
    matching = match(a.model, b.model)
    if a.gradients is None or b.gradients is None:
        ours, theirs, is_alike = a.total, b.total, np.array([matching.is_laid_out_alike.all()])
    else:
        ours, theirs = a.gradients[matching.rows_a], b.gradients[matching.rows_b]
        is_alike = matching.is_laid_out_alike
    return _between(ours, theirs / (factor, 1), is_alike)


def of_states(a: tuple[Model, State], b: tuple[Model, State]) -> dict[str, Gaps]:
    """For the weights and each name in the optimizer's state, over all matching parameters."""
    matching = match(a[0], b[0])
    ours = {name: tensors[matching.rows_a] for name, tensors in a[1].items()}
    theirs = {name: tensors[matching.rows_b] for name, tensors in b[1].items()}
    return _of_columns(ours, theirs, a[0].optimizer == b[0].optimizer, matching, slice(None))


def of_samples(a: Step, b: Step) -> tuple[str, dict[str, Gaps]]:
    """Also the name of the parameter. There are no gaps unless both runs sampled the same."""
    matching = match(a.model, b.model)
    for place in np.flatnonzero((matching.rows_a == a.sampled) & (matching.rows_b == b.sampled)):
        is_same_kind, rows = a.model.optimizer == b.model.optimizer, slice(place, place + 1)
        return matching.names[place], _of_columns(a.sample, b.sample, is_same_kind, matching, rows)
    return "", {}


def state_tolerance(name: str, matching: Matching, is_copy: bool) -> float:
    """`is_copy` is whether they come from a seed or a checkpoint, and not from an update."""
    if matching.has_16_bit_weights and (matching.has_other_dtypes or not is_copy):
        return _IN_16_BITS
    return _WEIGHTS_IN_32_BITS if name == WEIGHTS else _STATE_IN_32_BITS


def _of_columns(
    a: State, b: State, is_same_kind: bool, matching: Matching, rows: slice
) -> dict[str, Gaps]:
    """State that does not exist yet is zeros. Two kinds of optimizer have none in common."""
    gaps = {}
    for name in (
        {**a, **b} if is_same_kind else (WEIGHTS,) if WEIGHTS in a.keys() & b.keys() else ()
    ):
        zeros = np.zeros_like(a[name] if name in a else b[name])
        ours, theirs = a.get(name, zeros), b.get(name, zeros)
        is_read = ~((ours[:, 0] < 0) | (theirs[:, 0] < 0)) & matching.is_held_alike[rows]
        if is_read.any():
            ours, theirs = (np.where(is_read[:, None], each, 0) for each in (ours, theirs))
            gaps[name] = _between(ours, theirs, matching.is_laid_out_alike[rows])
    return gaps


def _between(a: Tensors, b: Tensors, is_laid_out_alike: NDArray[np.bool_]) -> Gaps:
    norms = np.maximum([a[:, 0], b[:, 0]], 0)  # an absent gradient is as good as zeros
    is_finite = np.isfinite(norms)
    norms = np.where(is_finite.all(0), norms, 0)
    sums = norms * [a[:, 1], b[:, 1]] * is_laid_out_alike
    larger = norms.max(0)
    size = larger + (_SHARE_OF_ALL * np.linalg.norm(larger) if len(larger) > 1 else 0)
    size[size == 0] = 1
    of_norms = np.where(is_finite[0] == is_finite[1], abs(norms[0] - norms[1]) / size, np.inf)
    return Gaps(of_norms, np.nan_to_num(abs(sums[0] - sums[1]) / size))

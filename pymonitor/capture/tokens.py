"""The rows of a batch of sequences that hold nothing to learn from, or to attend to."""

import re
from collections import UserDict
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pymonitor.capture.contents import Array, Contents, is_borrowed, named_arrays

IGNORE_INDEX = -100
_MAX_ELEMENTS = 2**22
_NOT_TOKENS = re.compile(r"type|segment|position|seq_idx|special", re.IGNORECASE)
_LENGTHS = re.compile(r"(?<![a-z])(lens?|lengths?)(?![a-z])", re.IGNORECASE)

# "shifted" is ignored but for the first label, which a causal model drops. "zeros" and "ones" are
# rows that may be a mask's, where no name says so.
Kind = Literal["masked", "empty", "ignored", "shifted", "zeros", "ones", "constant"]


class EmptyRows(NamedTuple):
    input: str
    kind: Kind
    rows: list[int]
    of: int  # the rows in the array
    value: int
    traced: list[int] | None = None  # their places before collating, if those were searched for

    def places(self) -> dict[int, int | None]:
        """For each row, the place of its sample among those drawn, if being empty shows that."""
        # If all are empty, it does not matter which is which.
        places = self.rows if len(self.rows) == self.of else self.traced
        return dict(zip(self.rows, places, strict=True)) if places else dict.fromkeys(self.rows)


def find_empty_rows(contents: Contents, is_one_sample: bool) -> list[EmptyRows]:
    found = []
    for name, array in named_arrays(contents.tree).items():
        array = array[None] if is_one_sample else array
        if array.ndim and len(array):
            found += [
                EmptyRows(name, kind, np.flatnonzero(flags).tolist(), len(array), value)
                for kind, flags, value in _tests(name.lower(), array)
                if flags.any()
            ]
    return found


def holds_tokens(contents: Contents) -> bool:
    return any(array.ndim == 2 and "int" in str(array.dtype) for array in contents.arrays)


def trace_to_samples(empty: EmptyRows, samples: list[Any]) -> EmptyRows:
    """It is certain only if there are just as many such samples as there are rows."""
    start = int(empty.kind == "shifted")
    places = [
        place
        for place, sample in enumerate(samples)
        if any(set(values[start:]) <= {empty.value} for values in _sequences_in(sample))
    ]
    is_certain = len(places) == len(empty.rows) and len(samples) == empty.of
    return empty._replace(traced=places) if is_certain else empty


def _sequences_in(sample: Any) -> Iterator[Sequence[Any]]:
    if type(sample) in (dict, tuple):
        named = sample.items() if isinstance(sample, dict) else enumerate(sample)
        for name, part in named:
            yield from () if _NOT_TOKENS.search(str(name)) else _sequences_in(part)
    elif isinstance(sample, UserDict):
        yield from _sequences_in(sample.data)
    elif type(sample) is str or (type(sample) is list and set(map(type, sample)) <= {int, bool}):
        yield sample
    elif isinstance(sample, Tensor | np.ndarray) and sample.ndim == 1:
        if not len(sample):
            yield []
        elif getattr(sample, "is_cpu", True) and not is_borrowed(sample):
            yield sample.tolist()


def _tests(name: str, array: Array) -> Iterator[tuple[Kind, NDArray[Any], int]]:
    if array.ndim > 1 and not array.shape[1]:
        yield "empty", np.ones(len(array), bool), 0
        return
    dtype = str(array.dtype).removeprefix("torch.")
    is_integer = dtype.startswith(("int", "uint8", "bool"))
    is_readable = is_integer or ("mask" in name and dtype.startswith("float"))
    if not is_readable or array.ndim > 2 or array.nbytes > 8 * _MAX_ELEMENTS:
        return
    if _NOT_TOKENS.search(name):
        return
    # A copy, since NumPy's view of the program's own tensor would make it unresizable.
    values = array.as_subclass(Tensor).clone().numpy() if isinstance(array, Tensor) else array
    if values.ndim == 1 and _LENGTHS.search(name) and not name.startswith("batch['cu_"):
        yield "empty", values == 0, 0
    elif values.ndim == 1 or values.shape[1] == 1:
        # One label for each sample, so only a batch with none at all has no mean.
        is_ignored = values.ravel() == np.int64(IGNORE_INDEX)
        yield "ignored", is_ignored & is_ignored.all(), IGNORE_INDEX
    else:
        yield from _tests_of_sequences(name, values)


def _tests_of_sequences(name: str, values: NDArray[Any]) -> Iterator[tuple[Kind, Any, int]]:
    first, low, high = values[:, 0], values[:, 1:].min(axis=1), values[:, 1:].max(axis=1)
    is_constant = (low == high) & (low == first)
    ends_ignored = (low == high) & (low == np.int64(IGNORE_INDEX))
    is_binary = min(low.min(), first.min()) >= 0 and max(high.max(), first.max()) <= 1
    if ends_ignored.any():
        yield "ignored", ends_ignored & is_constant, IGNORE_INDEX
        if (ends_ignored & ~is_constant).any():
            yield "shifted", ends_ignored, IGNORE_INDEX
    elif not is_binary:
        if values.dtype.kind != "f" and is_constant.any():
            yield "constant", is_constant, int(first[is_constant.argmax()])
    elif "key_padding_mask" in name or "attention_mask" in name:
        masked = int("key_padding" in name)
        yield "masked", is_constant & (first == masked), masked
    else:
        # Either value may mean padding, though not the one with which the other rows begin.
        beginnings = first[~is_constant]
        if not beginnings.size or beginnings.any():
            yield "zeros", is_constant & (first == 0), 0
        if (values.dtype == bool or "pad" in name) and not beginnings.any():
            yield "ones", is_constant & (first == 1), 1

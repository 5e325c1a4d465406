"""Reads the copy of a batch in NumPy, which unlike torch starts no thread pool where it is used."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pymonitor.capture.batches import Batch
from pymonitor.capture.contents import Contents, named_arrays
from pymonitor.diagnosis.curve import Floats

# Only so many elements are converted at a time, since bytes take four times the room as floats.
_BLOCK = 2**18


class BatchArray(NamedTuple):
    """One array of a batch, with a row for each sample."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    stored: NDArray[Any]  # two dimensions, with bfloat16 as its bits

    @property
    def is_integer(self) -> bool:
        return "int" in self.dtype

    def peaks(self) -> Floats:
        """Each row's largest magnitude."""
        width = max(1, _BLOCK // len(self.stored))
        peaks = np.zeros(len(self.stored))
        for start in range(0, self.stored.shape[1], width):
            block = self._as_floats(self.stored[:, start : start + width])
            np.maximum(peaks, np.abs(block).max(axis=1), out=peaks)
        return peaks

    def some_values(self) -> Floats:
        """All of a small array's, and an even spread of a large one's."""
        return self._as_floats(self.stored.ravel()[:: self.stored.size // _BLOCK | 1])

    def _as_floats(self, block: NDArray[Any]) -> Floats:
        if self.dtype == "bfloat16":
            block = (block.astype(np.int32) << 16).view(np.float32)
        return block.astype(np.float64)


def arrays_of(batch: Batch) -> list[BatchArray]:
    """Those in its copy that have a magnitude. NumPy's view would make the original unresizable."""
    arrays = []
    for name, array in named_arrays(batch.copy.tree).items() if batch.copy else ():
        dtype = str(array.dtype).removeprefix("torch.")
        if isinstance(array, torch.Tensor):
            try:
                array = (array.view(torch.int16) if dtype == "bfloat16" else array).numpy()
            except (TypeError, RuntimeError):
                continue
        if array.dtype.kind in "fiu" and array.size:
            shape = (1, *array.shape) if batch.is_one_sample or not array.ndim else array.shape
            arrays.append(BatchArray(name, dtype, shape, array.reshape(shape[0], -1)))
    return arrays


def are_all_checked(copy: Contents, checked: list[BatchArray]) -> bool:
    """Complex, structured and object arrays are not."""
    arrays = named_arrays(copy.tree).values()
    wanted = sum(0 not in array.shape and "bool" not in str(array.dtype) for array in arrays)
    return copy.is_whole and len(checked) >= wanted

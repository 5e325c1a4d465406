"""A batch's arrays in NumPy, which unlike torch starts no thread pool where it is used."""

import numpy as np
import torch

from pymonitor.formats.curve import Floats
from pymonitor.tracking.batches import Array


def as_floats(array: Array) -> Floats | None:
    """`None` for what has no magnitude, or cannot be read."""
    if isinstance(array, torch.Tensor):
        if array.dtype == torch.bfloat16:
            return (array.view(torch.int16).numpy().astype(np.int32) << 16).view(np.float32)
        try:
            array = array.numpy(force=array.is_cpu)
        except (TypeError, RuntimeError):
            return None
    if array.dtype.kind not in "fiu":
        return None
    return array if array.dtype.kind == "f" and array.itemsize > 2 else array.astype(np.float32)

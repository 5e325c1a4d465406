"""A step's fingerprint on its way to the file. csrc/core/fingerprint.h has the measured part."""

import math
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

BatchDigest = tuple[float, float, float]  # contents, indices and bytes
UNKNOWN = -math.inf
UNSEEN_BATCH: BatchDigest = (UNKNOWN, UNKNOWN, UNKNOWN)
# A norm and a direction. See Note [Signed sum].
TENSOR = np.dtype(("<f4", 2))
_BATCH = struct.Struct("=ddd")
# So many gradients are kept one by one before any step is thinned. They take 64 MB in the file,
# and each doubling of the run's length then adds half of that.
_GRADIENTS_IN_FULL = 6_000_000


def detail_interval(step: int, tensors: int) -> int:
    """It depends on nothing that two runs of one model could differ in."""
    return 1 << (step * tensors // _GRADIENTS_IN_FULL).bit_length()


def total_of(tensors: NDArray[Any]) -> NDArray[np.float32]:
    """Several tensors as one."""
    norms, directions = tensors.astype(np.float64).T
    with np.errstate(all="ignore"):
        norms = np.maximum(norms, 0)
        norm = np.sqrt(np.square(norms).sum())
        direction = (norms * directions).sum() / norm if 0 < norm < math.inf else 0
        return np.array([[norm, direction]], TENSOR.base)


@dataclass(slots=True)
class StepFingerprint:
    """docs/reference.md describes the fields. Steps share `model` and `settings` until they change.

    Attributes:
        sample: A parameter's number, and the names of its tensors with which `state` begins.
        columns: The names of the rest of `state`, each for one tensor of every parameter.
    """

    is_detailed: bool
    model: dict[str, Any] | None = None
    settings: dict[str, Any] | None = None
    random: dict[str, int] | None = None
    micro_batches: int = 0
    is_loaded: bool = False
    sample: tuple[int, tuple[str, ...]] | None = None
    columns: tuple[str, ...] = ()
    # These come with the record.
    batch: BatchDigest = UNSEEN_BATCH
    gradients: bytes = b""
    state: bytes = b""

    def receive(self, words: bytes, tensors: int) -> None:
        """It is thinned here, so that no output's queue holds what will not be written."""
        end = _BATCH.size + tensors * TENSOR.itemsize
        self.batch, self.state = _BATCH.unpack_from(words), words[end:]
        self.gradients = words[_BATCH.size : end]
        if not self.is_detailed:
            self.gradients = total_of(np.frombuffer(self.gradients, TENSOR)).tobytes()

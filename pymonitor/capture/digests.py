"""Hashes of a step's batches and of the random state, which are the same in every process.

A large array is hashed only in evenly spaced blocks, so an edit between them shows as other
gradients, and not as other data.
"""

import random
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from pymonitor import _native
from pymonitor.backends import devices
from pymonitor.backends.fingerprint import UNKNOWN, BatchDigest
from pymonitor.capture.batches import ORDINARY_BYTES, Batch, indices_of
from pymonitor.capture.contents import Array, Contents
from pymonitor.formats.fingerprints import DIGEST_RANGE


def digest_batches(batches: Sequence[Batch]) -> BatchDigest:
    """Each part is a sum over the samples, so it does not depend on how they were split."""
    contents = indices = size = 0.0
    for batch in batches:
        contents += digest_contents(batch.contents, batch.is_one_sample)
        numbers = indices_of(batch)
        # A string's hash differs between processes, and that of a tuple of ints does not.
        is_numbered = numbers and type(numbers[0]) is int
        indices += sum(map(hash, zip(numbers))) % DIGEST_RANGE if is_numbered else UNKNOWN
        size += batch.bytes
    # Small again, so that the ranks' sum is exact.
    return _wrapped(contents), _wrapped(indices), size


def digest_contents(contents: Contents | None, is_one_sample: bool) -> float:
    if not (contents and contents.arrays and contents.is_on_host) or contents.has_lost_arrays:
        return UNKNOWN
    if not contents.is_intact():
        return UNKNOWN
    digest = _native.digest_rows(contents.arrays, is_one_sample)
    if digest is None and contents.bytes <= ORDINARY_BYTES:
        digest = _native.digest_rows(list(map(_contiguous, contents.arrays)), is_one_sample)
    return UNKNOWN if digest is None else digest


def _wrapped(digest: float) -> float:
    return digest if digest == UNKNOWN else digest % DIGEST_RANGE


def _contiguous(array: Array) -> torch.Tensor | None:
    if isinstance(array, torch.Tensor):
        return array.as_subclass(torch.Tensor).contiguous()
    if array.dtype.kind not in "biufc" or not array.size:
        return torch.empty(0, device=devices.HOST)  # names, or other objects
    rows = np.array(array, order="C", ndmin=1)
    return torch.from_numpy(rows.reshape(len(rows), -1).view(np.uint8))


class RandomState:
    """Python's and NumPy's are slow to read, so each is followed only while it is drawn from."""

    def __init__(self) -> None:
        self._latest: dict[str, int] = {}
        self._followed: list[str] = []

    def read(self, device: torch.device, reads_all: bool) -> dict[str, int]:
        digests: dict[str, Any] = {
            "torch": _native.digest_rows([torch.default_generator.get_state()], True)
        }
        if not devices.is_host(device) and (state := devices.random_state(device)) is not None:
            digests["cuda"] = _native.digest_rows([state], True)
        if reads_all:
            slow = {name: read() for name, read in _SLOW_GENERATORS.items()}
            self._followed = [
                n for n, digest in slow.items() if self._latest.get(n, digest) != digest
            ]
            self._latest = slow
            return digests | slow
        for name in self._followed:
            digests[name] = _SLOW_GENERATORS[name]()
        return digests


def _numpys_state() -> int:
    state: Any = np.random.get_state(legacy=False)["state"]
    parts = (
        np.asarray(part).tobytes() if np.ndim(part) else b"%d" % part for part in state.values()
    )
    return zlib.crc32(b"".join(parts))


_SLOW_GENERATORS: dict[str, Callable[[], int]] = {
    "python": lambda: hash(random.getstate()[1]) % DIGEST_RANGE,
    "numpy": _numpys_state,
}

"""Lets diagnosis run the user's code without moving the run's random streams."""

import contextlib
import random
from collections.abc import Iterable, Iterator

import numpy as np
import torch


@contextlib.contextmanager
def random_state_restored(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    cards = sorted({device.index for device in devices if device.type == "cuda"})
    try:
        with torch.random.fork_rng(cards, device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)

"""Whether another wrapper takes turns with this one, as a GAN's players do.

A rewind does not take the other model back, so the loss cannot say which weights are better.
"""

import threading

_REMEMBERED_STEPS = 16
_thread = threading.local()


class AlternatingOptimizers:
    def __init__(self) -> None:
        self._step = 0
        self._turns = (-_REMEMBERED_STEPS, -_REMEMBERED_STEPS)  # own steps that followed another's

    def note_step(self) -> None:
        self._step += 1
        if getattr(_thread, "latest", self) is not self:
            self._turns = (self._turns[1], self._step)
        _thread.latest = self

    @property
    def are_present(self) -> bool:
        return self._step - self._turns[0] < _REMEMBERED_STEPS

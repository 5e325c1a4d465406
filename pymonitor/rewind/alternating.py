"""Whether another wrapper takes turns with this one, as a GAN's players do.

A rewind does not take the other model back, so the loss cannot say which weights are better.
"""

from pymonitor.guard.step import Guard, latest_on_thread

# Two turns within this many steps show a rhythm, as of a critic that takes several steps to one.
_REMEMBERED_STEPS = 16


class AlternatingOptimizers:
    def __init__(self) -> None:
        self._step = 0
        self._turns = (-_REMEMBERED_STEPS, -_REMEMBERED_STEPS)  # own steps that followed another's

    def note_step(self, guard: Guard) -> None:
        self._step += 1
        if getattr(latest_on_thread, "guard", id(guard)) != id(guard):
            self._turns = (self._turns[1], self._step)

    @property
    def are_present(self) -> bool:
        return self._step - self._turns[0] < _REMEMBERED_STEPS

"""Checks for the everyday mistakes of a training loop, one a file.

Note [Checks of the loop]
What these look at exists only on the training thread, so they run there, at the start of a step.
Each is a generator that yields how many steps it wants to sleep. It takes a cheap look now and
then, and follows the next few steps closely only if that look was suspicious. None of them waits
for a device, talks to another rank, or keeps a gradient or a graph from one step to the next.
"""

import math
from collections.abc import Collection

from pymonitor.backends import devices
from pymonitor.checks.loop import (
    eval_mode,
    losses,
    lr_schedule,
    no_gradient,
    not_in_optimizer,
    stale_gradients,
)
from pymonitor.checks.loop.helpers.modes import is_training
from pymonitor.checks.loop.view import INTERVAL, Loop, LoopCheck
from pymonitor.messages import say


class LoopChecks:
    def __init__(self, loop: Loop, muted: Collection[str], was_training: bool = False) -> None:
        self.loop = loop
        was_training |= is_training(loop.module)
        watches: dict[str, LoopCheck] = {
            "stale_gradients": stale_gradients.watch(loop),
            "not_in_optimizer": not_in_optimizer.watch(loop),
            "no_gradient": no_gradient.watch(loop),
            "eval_mode": eval_mode.watch(loop, was_training),
            "lr_schedule": lr_schedule.watch(loop),
        }
        watches = {code: watch for code, watch in watches.items() if code not in muted}
        if codes := {"wrong_loss_input", "loss_broadcast"}.difference(muted):
            watches[" and ".join(sorted(codes))] = losses.watch(loop, codes)
        self._watches = {} if "all" in muted else watches
        self._due = dict.fromkeys(self._watches, 0)
        self._next_due: float = 0
        self._age = -1

    def begin_step(self, step: int) -> None:
        self._age = age = self._age + 1
        if age < self._next_due:
            return
        if devices.is_any_capturing():  # a graph would repeat a check's kernels for ever
            self._next_due = age + INTERVAL
            self.loop.remove_hooks()
            return
        self.loop.step, self.loop.age = step, age
        for name in [name for name, due in self._due.items() if due <= age]:
            try:
                self._due[name] = age + next(self._watches[name])
            except Exception as error:
                del self._due[name]
                if not isinstance(error, StopIteration):
                    say(f"pymonitor has stopped looking for {name} ({error!r}). Training goes on.")
        self._next_due = min(self._due.values(), default=math.inf)

    def end_step(self) -> None:
        if self.loop.after_update:
            self.loop.after_update()

    def note_loss(self, loss: object) -> None:
        if self.loop.on_loss:
            self.loop.on_loss(loss)

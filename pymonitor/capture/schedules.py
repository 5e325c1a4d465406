"""Tells whether a resumed run's learning rate has started over.

The optimizer's state holds the rate, so the first step usually has the right one. What the
scheduler has forgotten shows only when it next sets the rate.
"""

import gc
import math
import weakref
from collections.abc import Generator
from typing import Any, NamedTuple

from torch.optim import Optimizer, lr_scheduler

from pymonitor.formats.resumes import AtSave
from pymonitor.model.rates import read_rates

# These take each rate from the one before, so their count of steps does not matter.
_WITHOUT_A_PLACE = (
    lr_scheduler.ExponentialLR,
    lr_scheduler.MultiplicativeLR,
    lr_scheduler.ReduceLROnPlateau,
)
# These begin at their base rate, but do not set it when they are made.
_RECURSIVE = (lr_scheduler.CosineAnnealingLR, lr_scheduler.PolynomialLR, lr_scheduler.MultiStepLR)
# A warm-up begins below this share of the rate that the run had reached.
_WARM_UP_SHARE = 0.25

# Each is sent the rate of the next step, and returns whether the schedule has started over.
Watch = Generator[None, float | None, bool]


class LoadedRates(NamedTuple):
    """The highest of the groups, as the checkpoint had them."""

    rate: float | None
    initial: float | None  # if there was a scheduler

    @classmethod
    def of(cls, optimizer: Optimizer) -> "LoadedRates":
        groups = optimizer.param_groups
        return cls(highest(read_rates(groups)), highest(read_rates(groups, "initial_lr")))


def highest(rates: list[float | None] | None) -> float | None:
    return max((rate for rate in rates or () if rate is not None), default=None)


def is_same(first: float | None, second: float | None) -> bool:
    return first is not None and second is not None and math.isclose(first, second, rel_tol=1e-6)


def find_schedulers(optimizer: Optimizer) -> list[Any]:
    """A search of the heap. A scheduler may hold a trainer's wrapper, which has the same state."""
    every = (o for o in gc.get_objects() if issubclass(type(o), lr_scheduler.LRScheduler))
    groups, state = optimizer.param_groups, optimizer.state
    owners = ((scheduler, vars(scheduler).get("optimizer")) for scheduler in every)
    return [
        s
        for s, owner in owners
        if getattr(owner, "param_groups", None) is groups or getattr(owner, "state", None) is state
    ]


def has_place(scheduler: Any) -> bool:
    """Whether it has been loaded, or told the step."""
    return bool(getattr(scheduler, "last_epoch", 0) > 1)


def watch_rates(saved: AtSave, loaded: LoadedRates, first: float | None) -> Watch:
    """For a rate that the program sets itself."""
    second = yield
    if first is None or second is None or loaded.rate is None:
        return False
    if is_same(second, loaded.rate) or is_same(second, saved.lr):
        return False
    if len(saved.first_lrs) == 2:
        began, went_on = saved.first_lrs
        return is_same(second, went_on) and (is_same(first, began) or is_same(first, loaded.rate))
    return is_same(first, loaded.initial) or first < min(second, _WARM_UP_SHARE * loaded.rate)


def watch_schedulers(
    found: list[Any], step: int, loaded: LoadedRates, first: float | None
) -> Watch:
    """For those that are at their start. One that is told the epoch on each call will leave it."""
    moving = [s for s in found if getattr(s, "last_epoch", None) == 0 and _would_differ(s, loaded)]
    return _until_one_moves(list(map(weakref.ref, moving)), step, loaded, first)


def _until_one_moves(
    references: list["weakref.ref[Any]"], step: int, loaded: LoadedRates, first: float | None
) -> Watch:
    steps = 0
    while any(reference() for reference in references):
        rate, steps = (yield), steps + 1
        for reference in references:
            if (count := getattr(reference(), "last_epoch", 0)) == 0:
                continue
            # A period that had just ended starts over rightly.
            period = getattr(reference(), "step_size", None)
            is_on_time = isinstance(period, int) and step % (steps * period) == 0
            is_warm_up = first is not None and rate is not None and first < rate
            is_unedited = is_same(first, loaded.rate) or is_same(first, loaded.initial)
            return bool(count == 1 and not is_on_time and (is_unedited or is_warm_up))
    return False


def _would_differ(scheduler: Any, loaded: LoadedRates) -> bool:
    """Not if it is built on another rate, which is a new schedule on purpose."""
    bases = [{"lr": rate} for rate in getattr(scheduler, "base_lrs", ())]
    if isinstance(scheduler, _WITHOUT_A_PLACE) or not is_same(
        highest(read_rates(bases)), loaded.initial
    ):
        return False
    if isinstance(scheduler, (*_RECURSIVE, lr_scheduler.StepLR)):
        return not is_same(loaded.rate, loaded.initial)
    own = [{"lr": rate} for rate in vars(scheduler).get("_last_lr", ())]
    return not is_same(loaded.rate, highest(read_rates(own)))

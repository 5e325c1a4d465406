"""Whether the run has learned nothing from some step to its end."""

from typing import Literal, NamedTuple

import numpy as np

from pymonitor.diagnosis.curve import Curve, runs_of, start_of_final
from pymonitor.diagnosis.excursions import Excursion
from pymonitor.diagnosis.losses import FIRST_ROWS, Losses, gaps_between

# A bad shard can make a few skips in a row, and the run then goes on.
_SKIPPED_ROWS = 10
# A loss scaler starts high, and halves its way down.
_OVERFLOWED_ROWS = 30
# Fewer equal losses or zero gradients can come from a stretch of easy or masked batches.
_FROZEN_ROWS = 20
# The rows in which to see how the loss came to rest.
_APPROACH_ROWS = 10
# A loss that has lost all but this share of its first value has fitted its task.
_FITTED = 1 / 50
# With sparse rewards a pause may be this many times as long as the longest one before.
_LONGER_PAUSE = 5
# A loss that moved by less than this share on each step was coming to rest anyway.
_RESTING_GAP = 1 / 200

# An explosion goes this many times its level high, and this many times beyond the untrained loss
# and the one that it leaves.
_EXPLOSION_HEIGHT, _EXPLOSION_PEAK = 10, 3
# The rest after it is flat if four stages of at least this many rows agree within this share.
_FLAT_ROWS, _FLAT = 100, 1 / 50
# The share of tensors with no gradient at all that shows units to have died.
_DEAD_TENSORS = 0.5


class Standstill(NamedTuple):
    sign: Literal["nonfinite", "no_gradient", "constant_loss", "collapsed"]
    step: int
    rows: int
    loss: float = np.nan  # at which it rests
    peak: float = np.nan  # of the explosion before a collapse


def find(curve: Curve, losses: Losses, excursions: list[Excursion]) -> Standstill | None:
    return _nonfinite(curve) or _frozen(losses) or _collapsed(losses, excursions)


def _nonfinite(curve: Curve) -> Standstill | None:
    bad_loss = curve.is_nonfinite("loss")
    is_bad = bad_loss | curve.is_nonfinite("grad_norm") | curve.where("action", "skip")
    start = start_of_final(is_bad)
    if bad_loss[-1] and not (curve.is_guarded or curve["scaler_skipped"][-1] == 1):
        enough = 1  # nothing stood between the NaN and the weights
    elif bad_loss[-1] or (curve.is_guarded and not curve.where("reason", "overflow")[-1]):
        enough = _SKIPPED_ROWS
    else:
        enough = _OVERFLOWED_ROWS
    rows = curve.rows_from(start)
    return Standstill("nonfinite", curve.step_at(start), rows) if rows >= enough else None


def _frozen(losses: Losses) -> Standstill | None:
    if len(losses) < _FROZEN_ROWS:
        return None
    values, curve = losses.values, losses.curve
    no_gradient = start_of_final(np.equal(curve["grad_norm"], 0))
    constant = start_of_final(np.equal(values, values[-1]))
    sign: Literal["no_gradient", "constant_loss"]
    if len(losses) - no_gradient >= _FROZEN_ROWS:
        start, sign = no_gradient, "no_gradient"
    elif len(losses) - constant >= _FROZEN_ROWS and _is_abrupt(losses, constant):
        start, sign = constant, "constant_loss"
    else:
        return None
    if start and (_has_fitted(losses, start) or _has_paused_before(losses, start)):
        return None
    return Standstill(sign, curve.step_at(start), curve.rows_from(start), float(values[-1]))


def _has_fitted(losses: Losses, start: int) -> bool:
    """Whether the loss rests at its floor, and came down to it rather than dropping out."""
    has_no_floor = losses.values.min() < 0 or not losses.shows_progress
    if has_no_floor and losses.values[-1] == 0 and losses.curve.has("reward").any():
        return False  # a policy's loss, of which the reward tells more
    before = losses.values[max(start - _APPROACH_ROWS, 0) : start]
    rest = np.median(losses.values[start:])
    first = max(losses.first_level, losses.values[0])  # it may fit within the first few steps
    fall = first - rest
    # The floor of a negated reward or similarity is not at zero.
    is_at_floor = abs(rest) < _FITTED * first or (rest < 0 and fall > -rest / 2)
    if not is_at_floor or rest > before.max():
        return False
    last_drop = before[-1] - rest
    was_on_its_way = last_drop < min(fall / 2, before[0] - before[-1])
    return bool(was_on_its_way or before.min() - rest < _FITTED * fall)


def _has_paused_before(losses: Losses, start: int) -> bool:
    """With sparse rewards the loss is 0 for long stretches, and then comes back."""
    # GRPO's loss can be 0 while its gradient is not.
    is_idle = (losses.values == 0) & ~(losses.curve["grad_norm"] > 0)
    longest = np.diff(runs_of(is_idle[:start])).max(initial=0)
    if start < FIRST_ROWS and "time" in losses.curve.columns:  # too soon to have seen a pause
        longest = _FROZEN_ROWS
    return bool(losses.values[-1] == 0 and len(losses) - start < _LONGER_PAUSE * longest)


def _is_abrupt(losses: Losses, start: int) -> bool:
    """A run that converges comes to rest slowly, and one that is rounded still has gradients."""
    norms = losses.curve["grad_norm"][start:]
    if (norms > 0).mean() > 0.5 and (losses.curve.is_guarded or np.ptp(norms) > 0):
        return False
    before = losses.values[max(start - _APPROACH_ROWS, 0) : start + 1]
    return start == 0 or bool(np.median(gaps_between(before)) > _RESTING_GAP * abs(before[-1]))


def _collapsed(losses: Losses, excursions: list[Excursion]) -> Standstill | None:
    """An explosion can kill every unit, and leave the loss of a constant guess with no NaN."""
    explosions = [each for each in excursions if each.height > _EXPLOSION_HEIGHT * abs(each.level)]
    if not explosions or explosions[-1].peak < _EXPLOSION_PEAK * losses.first_level:
        return None
    start, _, level, peak, *_ = explosions[-1]
    after = losses.values[start:]
    if len(tail := after[len(after) // 3 :]) < _FLAT_ROWS:
        return None
    stages = [np.median(part) for part in np.array_split(tail, 4)]
    rest = float(np.median(tail))
    if peak < _EXPLOSION_PEAK * rest:  # it stays where it jumped to, and so has a new task
        return None
    is_flat = np.ptp(stages) < _FLAT * abs(rest)
    # What comes back to a level that it had already settled at is not dead.
    has_lost_ground = start < FIRST_ROWS or rest > level + abs(level) / 2
    details = losses.curve.details
    shares = [details[step]["zero_share"] for step in details if "zero_share" in details[step]]
    has_dead_tensors = len(shares) > 1 and shares[-1] >= _DEAD_TENSORS > shares[0]
    if not (is_flat and (has_dead_tensors if shares else has_lost_ground)):
        return None
    curve = losses.curve
    return Standstill("collapsed", curve.step_at(start), curve.rows_from(start), rest, peak)

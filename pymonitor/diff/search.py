"""Goes through two runs step by step, to the first difference that is more than rounding.

Note [Rounding grows]: from equal weights, rounding moves a gradient by a known, small share. After
that the weights differ, and the gap can grow to any size. So a later gap counts only if it is
sudden, or if something that rounding cannot touch differs too, such as the batch or the rate.
"""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from pymonitor.diff import gaps, inputs
from pymonitor.diff.gaps import Gaps
from pymonitor.diff.reading import Model, Run, State, Step
from pymonitor.formats.fingerprints import WEIGHTS

# In the order in which they are blamed, if several differ on one step. An optimizer that was not
# loaded has lost its rate too, so its state comes before the settings.
Kind = Literal["weights", "data", "random_state", "optimizer_state", "settings", "gradients"]

# A gap is sudden if it is so many times the largest of so many steps before it.
_SUDDEN_FACTOR, _RECENT_STEPS = 30, 20
# A ReLU that tips over moves the gradient and not the loss. It does not move a norm by this much.
_GROSS_NORM_GAP = 0.25
# In a network with enough units for one to tip over on the first step, it moves no gradient by more
# than the first. A tensor with the second share of the whole norm, if it comes later, stays within
# the third.
_TIPPED_RELU_GAP, _LARGE_TENSOR, _UNMOVED = 3e-3, 0.05, 2e-6
# Adam turns the rounding of a gradient near 0 into a whole step, but only for a few elements.
_GROSS_STATE_GAP = 0.05
# Data that was itself computed can differ by rounding, and then moves the gradient by less.
_EFFECT_OF_DATA = 1e-5
_NAMED_PARAMETERS = 5


class Cause(NamedTuple):
    """Attributes:
    gap: The largest, as a share of a tensor's size, or 0 if that says nothing.
    detail: For the kind: names in the state, `Batches`, generators, or a `Setting`.
    is_sampled: Whether only one parameter could be compared.
    """

    kind: Kind
    parameters: list[str]
    gap: float = 0.0
    detail: object = None
    is_sampled: bool = False


class Parting(NamedTuple):
    a: Step
    b: Step
    causes: list[Cause]  # the one to blame comes first


@dataclass
class Outcome:
    """Attributes:
    precision: What the gradients were judged by, and whether it was seen and not assumed.
    idle: Differences that had no effect, each with the first step of `a` that had it.
    factor: Where the gradients part, by what one factor they do, if that is all.
    """

    precision: tuple[str, bool]
    real: Parting | None = None
    rounding: Parting | None = None
    idle: dict[Kind, int] = field(default_factory=dict)
    idle_generators: dict[str, None] = field(default_factory=dict)
    has_compared_batches: bool = False
    factor: float | None = None


class OtherModel(NamedTuple):
    """The detail of a cause, when the runs train other parameters."""

    unmatched: int


class Search:
    def __init__(self, a: Run, b: Run, offset: int, numbers: list[int]) -> None:
        """`numbers` are those of the steps of `a` that `b` has too, `offset` later."""
        self._a, self._b, self._offset, self._numbers = a, b, offset, numbers
        seen = {_precision_of(a), _precision_of(b)}
        # One that was not seen is taken for the coarsest, so that no rounding is called a fault.
        precision = next(name for name in gaps.GRADIENTS if name in seen or None in seen)
        self._outcome = Outcome((precision, precision in seen))
        tensors = len(a.places[a.first].model.parameters)
        self._tolerance = gaps.gradient_tolerance(precision, tensors, len(seen - {None}) <= 1)
        self._recent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT_STEPS))
        self._ignores_factor = False
        last = self._pair(numbers[-1])
        self._ends_alike = not any(
            each.largest for each in (gaps.of_gradients(*last), *gaps.of_samples(*last)[1].values())
        )

    def run(self) -> Outcome:
        outcome = self._outcome
        for number in self._numbers:
            is_same_text = self._a.text_of(number) == self._b.text_of(number + self._offset)
            if is_same_text and number != self._numbers[0]:
                continue
            a, b = self._pair(number)
            if causes := self._compare(a, b):
                causes.sort(key=lambda cause: get_args(Kind).index(cause.kind))
                outcome.real = Parting(a, b, causes)
                break
        return outcome

    def _pair(self, number: int) -> tuple[Step, Step]:
        return self._a.step(number), self._b.step(number + self._offset)

    def _next_pair(self, a: Step) -> tuple[Step, Step] | None:
        number = a.number + 1
        is_there = number in self._a.places and number + self._offset in self._b.places
        return self._pair(number) if is_there else None

    def _compare(self, a: Step, b: Step) -> list[Cause]:
        if others := gaps.match(a.model, b.model).others:
            return [Cause("weights", others[:_NAMED_PARAMETERS], detail=OtherModel(len(others)))]
        between = self._gradient_gaps(a, b)
        parameters = (
            _worst(gaps.match(a.model, b.model).names, between.each)
            if a.gradients is not None and b.gradients is not None
            else []
        )
        gradients = Cause("gradients", parameters, between.largest)
        is_real = self._are_gradients_apart(a, b, between)
        real_states, rounded_states = self._compare_states(a, b)
        causes = [
            *real_states,
            *self._compare_data(a, b, gradients, is_real),
            *self._compare_random_state(a, b, gradients, is_real),
            *self._compare_settings(a, b),
            *([gradients] if is_real else []),
        ]
        if is_real:
            self._outcome.factor = self._common_factor(a, b)
        self._recent["gradients"].append(between.over(self._tolerance))
        self._recent["state"].append(between.largest)
        rounded = [*rounded_states, *([gradients] if between.largest else [])]
        if rounded and not (causes or self._outcome.rounding):
            self._outcome.rounding = Parting(a, b, rounded)
        return causes

    def _is_sudden(self, what: str, gap: float) -> bool:
        return gap > _SUDDEN_FACTOR * max(self._recent[what], default=0)

    def _gradient_gaps(self, a: Step, b: Step) -> Gaps:
        """A guard sees the gradients after the program has clipped them, and `run` before."""
        is_seen_otherwise = a.model.is_guarded != b.model.is_guarded
        if is_seen_otherwise and not self._ignores_factor and self._common_factor(a, b):
            following = self._next_pair(a)
            self._ignores_factor = not (following and self._causes_in_samples(*following)[0])
        if not self._ignores_factor:
            return gaps.of_gradients(a, b)
        return gaps.of_gradients(a, b, _ratio(a, b))

    def _common_factor(self, a: Step, b: Step) -> float | None:
        factor = _ratio(a, b)
        if abs(factor - 1) <= self._tolerance.norm or a.gradients is None or b.gradients is None:
            return None
        return factor if gaps.of_gradients(a, b, factor).over(self._tolerance) <= 1 else None

    def _are_gradients_apart(self, a: Step, b: Step, between: Gaps) -> bool:
        """See Note [Rounding grows]."""
        loss_gap = 0.0
        if a.loss and b.loss and math.isfinite(a.loss - b.loss):
            loss_gap = abs(a.loss - b.loss) / max(abs(a.loss), abs(b.loss))
        has_loss_jumped = loss_gap > self._tolerance.norm and self._is_sudden("loss", loss_gap)
        self._recent["loss"].append(loss_gap)
        if (excess := between.over(self._tolerance)) <= 1:
            return False
        if not self._outcome.rounding:
            return not _is_tipped_relu(a, b, between)
        is_gross = bool(between.norms.max() > _GROSS_NORM_GAP)
        return self._is_sudden("gradients", excess) and (has_loss_jumped or is_gross)

    def _compare_states(self, a: Step, b: Step) -> tuple[list[Cause], list[Cause]]:
        """Those that differ, and those that do by rounding alone."""
        has_rounded = self._outcome.rounding is not None
        real, rounded = self._causes_in_samples(a, b)
        largest = max((cause.gap for cause in (*real, *rounded)), default=0.0)
        if has_rounded:
            real = [c for c in real if c.gap > _GROSS_STATE_GAP and self._is_sudden("state", c.gap)]
        self._recent["state"].append(largest)
        ours, theirs = _whole_state(self._a, a), _whole_state(self._b, b)
        if ours and theirs and not has_rounded:
            whole, rounded_in_whole = _causes_in_states(ours, theirs, self._is_copy(a, b))
            rounded = rounded_in_whole or rounded
        else:
            whole = self._lost_in_load(a, b)
        return list({cause.kind: cause for cause in (*real, *whole)}.values()), rounded

    def _lost_in_load(self, a: Step, b: Step) -> list[Cause]:
        """A resumed run's own save stands for the other run, which went straight on."""
        run, step = (self._a, a) if a.is_loaded else (self._b, b)
        if (
            a.is_loaded == b.is_loaded
            or not step.state
            or not (saved := run.saved_before(step.number))
        ):
            return []
        return _causes_in_states(saved, (step.model, step.state), True)[0]

    def _causes_in_samples(self, a: Step, b: Step) -> tuple[list[Cause], list[Cause]]:
        name, columns = gaps.of_samples(a, b)
        real, rounded = _as_causes(
            columns, [name], gaps.match(a.model, b.model), self._is_copy(a, b)
        )
        return [cause._replace(is_sampled=True) for cause in real], rounded

    def _is_copy(self, a: Step, b: Step) -> bool:
        return a.number == self._numbers[0] or a.is_loaded != b.is_loaded

    def _compare_data(self, a: Step, b: Step, gradients: Cause, is_real: bool) -> list[Cause]:
        outcome, batches = self._outcome, inputs.compare_batches(a, b)
        outcome.has_compared_batches = batches.differ is not None
        if not batches.differ:
            return []
        if batches.is_split_alike:
            has_effect = gradients.gap > _EFFECT_OF_DATA
        else:
            has_effect = bool(outcome.rounding and batches.has_other_samples)
        # Once batches have differed with no effect, they may just be recorded in another way.
        if is_real or (has_effect and "data" not in outcome.idle):
            return [gradients._replace(kind="data", detail=batches)]
        outcome.idle.setdefault("data", a.number)
        return []

    def _compare_random_state(
        self, a: Step, b: Step, gradients: Cause, is_real: bool
    ) -> list[Cause]:
        """One that is not drawn from between steps cannot have moved a gradient."""
        if not (generators := inputs.other_generators(a, b)):
            return []
        is_new = "random_state" not in self._outcome.idle
        is_lost = is_new and a.is_loaded != b.is_loaded and gradients.gap > _EFFECT_OF_DATA
        if is_real or (is_lost and self._outcome.rounding):
            moving = {*_drawn_from(self._a, a), *_drawn_from(self._b, b)}
            if drawn := [name for name in generators if name in moving]:
                return [gradients._replace(kind="random_state", detail=drawn)]
        self._outcome.idle.setdefault("random_state", a.number)
        self._outcome.idle_generators |= dict.fromkeys(generators)
        return []

    def _compare_settings(self, a: Step, b: Step) -> list[Cause]:
        settings = inputs.compare_settings(a, b)
        # An optimizer may keep what it has learned in its groups, and rounding moves that too.
        learned = max((each.gap for each in settings if each.name != "lr"), default=0.0)
        if self._outcome.rounding and not (
            learned > _GROSS_STATE_GAP and self._is_sudden("settings", learned)
        ):
            settings = [each for each in settings if each.name == "lr"]
        self._recent["settings"].append(learned)
        names = gaps.match(a.model, b.model).names
        kinds = a.model.optimizer, b.model.optimizer
        if kinds[0] != kinds[1] and a.number == self._numbers[0]:
            following = self._next_pair(a)
            if settings or (following and self._causes_in_samples(*following)[0]):
                settings.insert(0, inputs.Setting("optimizer", kinds, math.inf, names))
        if a.is_skipped != b.is_skipped and np.isfinite([a.total, b.total]).all():
            settings.append(inputs.Setting("skipped", (a.is_skipped, b.is_skipped), math.inf, []))
        could_show = a.number < self._numbers[-1] or "settings" in self._outcome.idle
        if settings and self._ends_alike and could_show:
            self._outcome.idle.setdefault("settings", a.number)
            return []
        return [Cause("settings", s.parameters[:_NAMED_PARAMETERS], detail=s) for s in settings[:1]]


def _causes_in_states(
    a: tuple[Model, State], b: tuple[Model, State], is_copy: bool
) -> tuple[list[Cause], list[Cause]]:
    """Those that differ, and those that do by rounding alone."""
    matching = gaps.match(a[0], b[0])
    return _as_causes(gaps.of_states(a, b), matching.names, matching, is_copy)


def _as_causes(
    columns: dict[str, Gaps], names: list[str], matching: gaps.Matching, is_copy: bool
) -> tuple[list[Cause], list[Cause]]:
    real: list[Cause] = []
    rounded: list[Cause] = []
    kind: Kind
    for kind in ("weights", "optimizer_state"):
        own = {
            n: each
            for n, each in columns.items()
            if (n == WEIGHTS) == (kind == "weights") and each.largest
        }
        apart = {
            n: each
            for n, each in own.items()
            if each.largest > gaps.state_tolerance(n, matching, is_copy)
        }
        if chosen := apart or own:
            worst = np.max([each.each for each in chosen.values()], 0)
            (real if apart else rounded).append(
                Cause(kind, _worst(names, worst), float(worst.max()), list(chosen))
            )
    return real, rounded


def _drawn_from(run: Run, step: Step) -> list[str]:
    """The generators that moved in this step, or in the next if nothing is known from before."""
    has_earlier = step.number - 1 in run.places and not step.is_loaded
    neighbour = step.number - 1 if has_earlier else step.number + 1
    return inputs.other_generators(step, run.step(neighbour)) if neighbour in run.places else []


def _whole_state(run: Run, step: Step) -> tuple[Model, State] | None:
    if step.state:
        return step.model, step.state
    return None if step.is_loaded else run.saved_before(step.number)


def _worst(names: list[str], each: NDArray[np.float64]) -> list[str]:
    """Without those whose gap is small beside the largest."""
    rows = np.argsort(-each, kind="stable")[:_NAMED_PARAMETERS]
    return [names[row] for row in rows if each[row] and each[row] >= each.max() / _SUDDEN_FACTOR]


def _ratio(a: Step, b: Step) -> float:
    ours, theirs = float(a.total[0, 0]), float(b.total[0, 0])
    return theirs / ours if 0 < ours < math.inf and 0 < theirs < math.inf else 1.0


def _is_tipped_relu(a: Step, b: Step, between: Gaps) -> bool:
    """It moves the gradients before it a little, and leaves those after it as they were."""
    if a.gradients is None or b.gradients is None or between.largest > _TIPPED_RELU_GAP:
        return False
    norms = a.gradients[gaps.match(a.model, b.model).rows_a, 0]
    return bool((between.each[norms > _LARGE_TENSOR * a.total[0, 0]] < _UNMOVED).any())


def _precision_of(run: Run) -> str | None:
    dtypes = {parameter.dtype for parameter in run.places[run.first].model.parameters}
    seen = run.precisions | (dtypes - {"float32"})
    return next((name for name in gaps.GRADIENTS if name in seen), None)

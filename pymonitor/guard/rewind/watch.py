"""Tells the rewinder of each step, and carries out its orders."""

import contextlib
import enum
import math
from collections.abc import Sequence
from typing import Any, Protocol

from pymonitor import _native, torch_internals
from pymonitor.backends import devices
from pymonitor.backends.scalars import Scalar
from pymonitor.backends.verdict import HostVerdict, Verdict
from pymonitor.diagnosis import rewinds, stopped
from pymonitor.diagnosis.rewinds import Episode, HeldRates
from pymonitor.formats.messages import say
from pymonitor.guard.halt import TrainingDiverged, diverged
from pymonitor.guard.rewind import inspection, outcomes
from pymonitor.guard.rewind.rates import GroupShares, scaled_rates, scheduled_rates
from pymonitor.guard.rewind.rivals import Rivals
from pymonitor.guard.rewind.store import SnapshotStore
from pymonitor.guard.step import Guard, StepRecorder
from pymonitor.records import Finding

# In the order of Task in csrc/core/rewind.h.
_Task = enum.IntEnum(
    "_Task", "NOTHING SNAPSHOT INSPECT RAISE TRY TRY_NEXT KEEP UNDO REWIND GIVE_UP", start=0
)
_SKIPPED = HostVerdict(
    skips=True, divisor=1, restores_statistics=True, halts=False, is_notable=True
)
# An edit of the weights this many steps before a rise is taken for its cause.
_EDIT_REACH = 4
_STEPS_TO_EXPECT_A_LOSS = 10
# The least that stands in for the earlier largest weight when there are no snapshots.
_ANY_WEIGHT = 1e8


class RewindRecorder(StepRecorder, Protocol):
    def note_rewind(self, finding: Finding) -> None: ...
    def note_stop(self, finding: Finding) -> None: ...


class DivergenceWatch:
    def __init__(self, guard: Guard) -> None:
        self._guard, self._may_rewind = guard, guard.policy.on_divergence == "rewind"
        self._is_active = guard.policy.on_divergence != "log"
        self._rewinder = _native.Rewinder(self._may_rewind)
        self._store: SnapshotStore | None = None
        self.shares = GroupShares()
        self._outcomes, self._rivals = outcomes.Outcomes(), Rivals()
        self._versions: int | None = None
        self._edited_at = self._sudden_edit_at = -2
        self._bad_weight: str | None = None
        self._first_gradients: list[int | None] = []  # how many were not zero
        self._peaks: list[float] = []  # at first if there are no snapshots, or else on a trial
        self._steps_with_no_loss = 0
        self._has_warned_of_trial = False

    @property
    def rewinds(self) -> int:
        return self._rewinder.rewinds

    @property
    def _held(self) -> HeldRates:
        return HeldRates(self._rewinder.held_to, bool(self.shares.kept))

    def save(self) -> bytes | None:
        # The trial cannot end here, since one rank may be saving alone.
        if self._rewinder.is_on_trial and self._guard.is_leader and not self._has_warned_of_trial:
            self._has_warned_of_trial = True
            say(rewinds.saved_on_trial(Episode(*self._rewinder.episode)))
        return self._rewinder.history if self._is_active or self.rewinds else None

    def load(self, history: bytes | None, shares: Sequence[float]) -> None:
        """The snapshots are of other weights than those that came with the checkpoint."""
        self._rewinder, self.shares = _native.Rewinder(self._may_rewind), GroupShares(shares)
        if history is not None:
            self._rewinder.history = history
        if self._store:
            self._store.is_stale = True
        if self._rewinder.held_to < 1 and self._guard.is_leader:
            say(rewinds.resumed(self._held, self._may_rewind))

    def step(
        self, loss: Scalar | None, scaling: dict[str, Scalar], recorder: RewindRecorder
    ) -> tuple[Verdict, Any]:
        self._rivals.note_step()
        step = self._watched_step if self._is_active else self._guard.step
        try:
            return step(loss, scaling, recorder)
        except TrainingDiverged as halt:
            weight = self._bad_weight if halt.reason == "divergence" else None
            last_step = self._guard.steps - 1
            recorder.note_stop(stopped.describe(halt.step or 0, last_step, str(halt), weight))
            raise

    def _watched_step(
        self, loss: Scalar | None, scaling: dict[str, Scalar], recorder: RewindRecorder
    ) -> tuple[Verdict, Any]:
        guard = self._guard
        is_first = self._prepare(loss is not None or guard.pending.loss is not None, recorder)
        assert self._store is not None
        groups = guard.optimizer.param_groups
        rates = scheduled_rates(groups)
        factor = self._rewinder.rate_factor(scheduled := max(rates, default=0.0))
        factors = self.shares.factors(rates, factor)
        try:
            with self._store.noting_own_keys(), scaled_rates(groups, factors):
                result = guard.step(loss, scaling, recorder)
            if is_first and self._may_rewind:
                self._reserve(self._store, after_step=True)
            self._follow(scheduled * factor, recorder)
        except TrainingDiverged as halt:
            if halt.reason == "divergence" or not self._rescue(halt, recorder):
                raise
            return _SKIPPED, None
        return result

    def finish(self, recorder: RewindRecorder) -> None:
        """A run must not end on old weights that have not proved themselves."""
        if self._rewinder.is_on_trial:
            self._cut_trial_short(self._has_new_weights(), recorder)

    def _has_new_weights(self) -> bool:
        """Whether the program has put in weights of its own since the trial's latest step."""
        assert self._store is not None
        is_edited = self._versions not in (None, self._add_up_versions())
        if not is_edited or self._edited_at == self._guard.steps - 1:
            return False
        with self._waiting():
            return inspection.are_replaced(inspection.peaks_of(self._store.weights), self._peaks)

    def _cut_trial_short(self, has_new_weights: bool, recorder: RewindRecorder) -> None:
        assert self._store is not None
        _, slot, _ = self._rewinder.undo()
        episode = Episode(*self._rewinder.episode)
        if has_new_weights or not self._store.can_restore():
            self._store.is_stale = True
            if self._guard.is_leader:
                say(rewinds.replaced_on_trial(episode))
            return
        with self._waiting():
            self._store.restore(slot, ends_streak=False)
        self._versions = None
        recorder.note_rewind(rewinds.describe(episode, False, self._held, True))

    def _prepare(self, has_loss: bool, recorder: RewindRecorder) -> bool:
        """Returns whether the snapshots begin, or begin again, with this step."""
        guard = self._guard
        if guard.backend.is_capturing():
            raise RuntimeError(
                "this step cannot be captured in a graph, because on_divergence needs the host to "
                "see every step. Capture the forward and backward passes, and then call step()"
            )
        self._steps_with_no_loss = 0 if has_loss else self._steps_with_no_loss + 1
        if self._steps_with_no_loss == _STEPS_TO_EXPECT_A_LOSS and guard.is_leader:
            say(
                "pymonitor is given no loss, so on_divergence can notice only broken weights. "
                "Call step(loss=loss)."
            )
        guard.follow_parameters()
        if self._store and self._rewinder.is_on_trial:
            with self._waiting():
                (has_new_weights,) = guard.ranks.on_any_rank([self._has_new_weights()])
            # New snapshots would take the place of the weights that the trial has put aside.
            if has_new_weights or not self._store.is_current():
                self._cut_trial_short(has_new_weights, recorder)
        if self._store and self._store.is_current():
            if self._versions not in (None, self._add_up_versions()):
                # An edit after every step, such as a constraint, explains nothing.
                if self._edited_at < guard.steps - 1:
                    self._sudden_edit_at = guard.steps
                self._edited_at = guard.steps
            self._versions = None
            return False
        self._store, self._versions = SnapshotStore(guard, self._store), None
        self._outcomes.clear()
        slot = self._rewinder.begin(guard.steps)
        with self._waiting():
            self._first_gradients = inspection.count_nonzero_gradients(self._store.weights)
            self._peaks = [] if self._may_rewind else inspection.peaks_of(self._store.weights)
        if self._may_rewind:
            self._reserve(self._store, after_step=False)
            self._take_snapshot(self._store, slot)
        return True

    def _take_snapshot(self, store: SnapshotStore, slot: int) -> None:
        store.take(slot)
        rates = scheduled_rates(self._guard.optimizer.param_groups)
        self.shares.note_snapshot(slot, rates, self._rewinder.held_to)

    def _reserve(self, store: SnapshotStore, after_step: bool) -> None:
        store.is_stale = True  # so that a program which catches the error gets it again
        with self._waiting():
            store.reserve(after_step)
        store.is_stale = False

    def _follow(self, rate: float, recorder: RewindRecorder) -> None:
        guard, rewinder = self._guard, self._rewinder
        self._outcomes.add(guard.backend.state, rate)
        is_prompt = rewinder.is_on_trial or devices.is_host(guard.model.parameters.device)
        while len(self._outcomes) > (0 if is_prompt else outcomes.LAG):
            state, used_rate = self._outcomes.take()
            if _native.GuardState(state).halted:
                # The guard would see it much later, and by then a restore could have cleared it.
                self._outcomes.clear()
                with self._waiting():
                    guard.raise_if_halted(may_communicate=True)
            else:
                self._obey(rewinder.advance(state, used_rate, guard.steps), recorder)
        self._versions = self._add_up_versions()
        if rewinder.is_on_trial and self._store:
            with self._waiting():
                self._peaks = inspection.peaks_of(self._store.weights)

    def _rescue(self, halt: TrainingDiverged, recorder: RewindRecorder) -> bool:
        """Whether the streak of skips came from broken weights, which are now replaced."""
        if not self._may_rewind or self._guard.policy.on_nonfinite == "raise":
            return False
        earlier, steps = self.rewinds, self._guard.steps
        self._obey(self._rewinder.inspect_at_halt(halt.step or 0, steps), recorder)
        return self.rewinds > earlier

    def _obey(self, order: tuple[int, int, int], recorder: RewindRecorder) -> None:
        task, slot, spare = order
        if task == _Task.NOTHING:
            return
        assert self._store is not None
        if task == _Task.SNAPSHOT:
            if self._may_rewind:
                self._take_snapshot(self._store, slot)
            return
        if task == _Task.INSPECT:
            self._obey(self._inspect(self._store, slot, spare), recorder)
            return
        if task == _Task.TRY:
            self._store.take(spare)
            self._has_warned_of_trial = False
        if task not in (_Task.RAISE, _Task.KEEP):
            with self._waiting():
                self._store.restore(slot, ends_streak=task in (_Task.REWIND, _Task.GIVE_UP))
        if task in (_Task.KEEP, _Task.REWIND) and self._rewinder.held_to < 1:
            self.shares.go_back_to(slot, scheduled_rates(self._guard.optimizer.param_groups))
        self._outcomes.clear()  # they are of weights that have gone
        if task not in (_Task.TRY, _Task.TRY_NEXT):
            self._announce(_Task(task), recorder)

    def _inspect(self, store: SnapshotStore, oldest: int, newest: int) -> tuple[int, int, int]:
        guard, weights, began = self._guard, store.weights, Episode(*self._rewinder.episode).began
        with self._waiting():
            guard.backend.wait(math.inf)
            if self._may_rewind:
                earlier = store.peaks_in(oldest)
            else:  # a mask may be infinite by design
                earlier = [max(_ANY_WEIGHT, peak) for peak in self._peaks]
            flags = inspection.are_wrecked(inspection.peaks_of(weights), earlier)
            newer = store.peaks_in(newest) if self._may_rewind else earlier
            flags.append(any(inspection.are_wrecked(newer, earlier)))
            flags.append(self._sudden_edit_at >= max(began - _EDIT_REACH, 0))
            flags.append(any(map(math.isnan, earlier)) and any(map(math.isnan, newer)))
            flags = guard.ranks.on_any_rank([*flags, self._rivals.are_present])
            *are_bad, is_newer_bad, was_edited, is_hopeless, has_rival = flags
            is_dead = inspection.has_dead_units(weights, self._first_gradients, guard.ranks)
        bad = (weight for weight, is_bad in zip(weights, are_bad, strict=True) if is_bad)
        self._bad_weight = next(map(guard.model.parameters.name_of.get, bad), None)
        if is_hopeless and any(are_bad):
            raise diverged(began, "divergence", rewinds.why_hopeless(self._bad_weight))
        return self._rewinder.after_inspection(
            any(are_bad), is_newer_bad, is_dead, was_edited, has_rival
        )

    def _announce(self, task: _Task, recorder: RewindRecorder) -> None:
        episode = Episode(*self._rewinder.episode, weight=self._bad_weight)
        if task == _Task.RAISE:
            raise diverged(episode.began, "divergence", rewinds.why_raised(episode))
        if task == _Task.GIVE_UP:
            message = rewinds.why_given_up(episode, _native.MAX_REWINDS)
            raise diverged(episode.began, "divergence", message)
        recorder.note_rewind(rewinds.describe(episode, task != _Task.UNDO, self._held))

    def _add_up_versions(self) -> int:
        return sum(map(torch_internals.version_of, self._guard.model.parameters.tensors))

    def _waiting(self) -> contextlib.AbstractContextManager[Any]:
        on_gpu = devices.is_cuda(self._guard.model.parameters.device)
        return devices.waits_allowed() if on_gpu else contextlib.nullcontext()

"""The plug-in that gathers a step's batches, and keeps those of a bad step for diagnosis."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any

from pymonitor.backends.measurement import StepInputs
from pymonitor.backends.verdict import Verdict
from pymonitor.capture import in_hand
from pymonitor.capture.batches import ORDINARY_BYTES, SAMPLED_STEPS, Batch, StepBatches, StepTracer
from pymonitor.capture.contents import Contents
from pymonitor.capture.passes import Fetched
from pymonitor.errors import raise_if_programs
from pymonitor.events import Observer
from pymonitor.guard.monitor import Monitor
from pymonitor.step_facts import BatchFacts

# The limit for each of: the coming step's batches, those whose verdict is still on the device, and
# the copies of bad ones that wait for diagnosis.
MAX_BYTES = 256 * 2**20
# A tensor from a DataLoader worker holds a file descriptor, and the usual limit is 1024.
MAX_ARRAYS = 128
# However large they are. A device is usually a step behind, so fewer would lose every bad batch.
_MIN_BATCHES = 2
MAX_BATCHES_A_STEP = 1024
_LARGEST_COPY = 2**30
# Empty rows that do no harm show in so many steps, or else are too rare to meet a NaN by chance.
_STEPS_SEARCHED_FOR_EMPTY_ROWS = 256


class _HeldBatches:
    """Keeps the contents of its latest batches, within the limits."""

    def __init__(self) -> None:
        self._entries: deque[tuple[Batch, int, int]] = deque()
        self._bytes = self._arrays = 0
        self._by_address: weakref.WeakValueDictionary[int, Contents] = weakref.WeakValueDictionary()

    def add(self, batch: Batch) -> None:
        if contents := batch.contents:
            self._entries.append((batch, contents.bytes, len(contents.arrays)))
            for address in contents.addresses:
                self._by_address[address] = contents
            self._bytes += contents.bytes
            self._arrays += len(contents.arrays)
        while self._arrays > MAX_ARRAYS or (
            self._bytes > MAX_BYTES and len(self._entries) > _MIN_BATCHES
        ):
            self._take_oldest().let_go()

    def hand_on(self, batch: Batch) -> None:
        """Stops counting the batch, if it is still here. They leave in the order that they came."""
        if self._entries and self._entries[0][0] is batch:
            self._take_oldest()

    def note_later_batch(self, later: Contents) -> None:
        """Memory that we still hold can come again only from a loader that reuses it."""
        for address in later.addresses:
            held = self._by_address.get(address)
            if address and held and held is not later and address in held.addresses:
                held.overwritten.add(address)

    def _take_oldest(self) -> Batch:
        batch, size, arrays = self._entries.popleft()
        self._bytes -= size
        self._arrays -= arrays
        return batch


class BatchTracker(Observer):
    activity = "looking at the batches"

    def __init__(self, monitor: Monitor) -> None:
        self._guard, self._monitor = monitor.guard, monitor
        self._is_diagnosed = "all" not in monitor.settings.mute
        self.epochs = 0  # begun
        self.has_own_loader = False  # `track` or a trainer's integration gives it the batches
        self.saves_incidents = False
        self._is_under_trainer = False  # which says exactly what batches a step has
        self.tracer: StepTracer | None = None
        self._steps = 0
        self._latest: Batch | None = None  # for a further step on the same batch
        self._held: Batch | None = None  # the same batch, as the coming step holds it
        self._fetched = 0  # in this pass, since its last step
        self._fetched_for: list[int] = []  # the first two steps of this pass
        self.last_pass_length: int | None = None
        self._shapes: list[tuple[int, ...]] = []
        self._has_new_shapes = True
        self._size = self._length = 0
        self.most_bytes = 0  # of a batch that has got as far as its step
        # Since the last step.
        self._coming: list[Batch] = []
        self._accumulated: _HeldBatches | None = None
        self._batches = self._samples = self._longest = 0
        self._wait = 0.0
        self._current: StepBatches | None = None  # to the step that is under way
        self._queued: deque[tuple[Verdict, StepBatches]] = deque()
        self._thread: int | None = None  # that of those steps
        self._undecided = _HeldBatches()
        self._copies: weakref.WeakSet[Contents] = weakref.WeakSet()

    def begin_epoch(self, trainers_epoch: int | None) -> None:
        """A trainer numbers its own, and goes on with the same one after a resume."""
        self._is_under_trainer = trainers_epoch is not None
        self.epochs = self.epochs + 1 if trainers_epoch is None else trainers_epoch + 1

    def add(self, fetched: Fetched, is_shared: bool, is_part: bool = False) -> None:
        """Args:
        is_shared: Whether another tracker may be given it too.
        is_part: Whether it is a further loader's share of the micro-batch that was added last.
        """
        batch, contents = (
            fetched.batch.duplicate() if is_shared else fetched.batch,
            fetched.contents,
        )
        if is_part:
            self.before_fetch()  # which knows only of the latest
        elif (shapes := contents.shapes) != self._shapes:
            self._shapes, self._has_new_shapes = shapes, True
            self._size = next(filter(None, shapes), (0,))[0]
            self._length = max([shape[1] for shape in shapes if len(shape) > 1], default=0)
        self._latest = Batch(batch.contents, is_one_sample=batch.is_one_sample)
        self._held = batch
        if not self._guard.backend.is_behind():  # while the device is busy, a wait costs nothing
            self._wait += fetched.wait
        if not is_part:
            self._batches += 1
            self._fetched += 1
            self._samples += 1 if batch.is_one_sample else self._size
        if self._length > self._longest:
            self._longest = self._length
        if self._queued:
            self._undecided.note_later_batch(contents)
        # A step's only batch is the program's own, so holding it costs nothing.
        if self._coming:
            self._accumulate(batch, contents)
        else:
            self._coming.append(batch)

    def before_fetch(self) -> None:
        """The loader is about to run, and may free or refill what it gave last."""
        held, self._held, self._latest = self._held, None, None
        if held and held.contents:
            held.contents.give_back_borrowed(ORDINARY_BYTES)

    def forget_latest(self) -> None:
        """For a caller that gives each step its batches, and itself minds what a loader reuses."""
        self._held = self._latest = None

    def end_pass(self) -> None:
        self.before_fetch()
        self.tracer, self._fetched_for, self._fetched = None, [], 0

    def state_dict(self) -> dict[str, Any]:
        return {"epochs": self.epochs}

    def load_state_dict(self, parts: Mapping[str, Any]) -> None:
        self.epochs = parts["epochs"]

    def before_step(self, step: StepInputs) -> None:
        """Hands the step's batches to diagnosis, and adds what is known about them to its facts."""
        if self._current:
            self.catch_up()
        if not (batches := self._coming):
            if not (latest := self._latest):
                return
            self._held = Batch(latest.contents, is_one_sample=latest.is_one_sample)
            batches.append(self._held)
        for batch in batches:
            if batch.bytes > self.most_bytes:
                self.most_bytes = batch.bytes
        if self._reads_ahead() and not self._is_under_trainer:
            for batch in batches:
                batch.contents = batch.indices = None
        step.facts.tracked = BatchFacts(
            epoch=self.epochs - 1,
            batches=self._batches,
            wait=int(self._wait * 1e6) / 1e6,
            samples=self._samples or None,
            length=self._longest or None,
            shapes=list(map(list, self._shapes[:8])) if self._has_new_shapes else None,
        )
        self._steps += 1
        self._current = StepBatches(self._steps, batches, self.saves_incidents)
        if self.tracer:
            self.tracer.pause(True)  # the step itself is no part of the trace
            self._current.trace = self.tracer.conclude()
        self._monitor.observers.tell("on_batches", self._current)
        self._coming, self._accumulated = [], None
        self._batches = self._samples = self._longest = 0
        self._wait, self._has_new_shapes = 0.0, False
        step.facts.batches_id = self._steps

    def after_step(self, step: StepInputs, verdict: Verdict) -> None:
        """Copies the step's batches if it was notable, or holds them until a device has said."""
        step_batches, self._current = self._current, None
        if self.tracer:
            self.tracer.pause(False)
        if self._queued:
            self.catch_up()
        if not step_batches:
            return
        if not self._queued and (is_notable := verdict.is_notable) is not None:
            self._copy_and_let_go(step_batches, is_notable)
            return
        self._queued.append((verdict, step_batches))
        self._thread = threading.get_ident()
        for batch in step_batches.batches:
            self._undecided.add(batch)

    def on_error(self, error: BaseException) -> None:
        if self.tracer:
            self.tracer.pause(False)
        self.catch_up()

    def facts_of_crash(self, error: BaseException) -> dict[str, Any]:
        is_ahead = self._reads_ahead() and not self._is_under_trainer
        return in_hand.describe(error, [] if is_ahead else self._coming, self.most_bytes)

    def on_drop(self) -> None:
        if threading.get_ident() == self._thread:  # no other may read the program's batches
            self.catch_up()

    def catch_up(self) -> None:
        """Concludes the steps whose verdict is known by now. Call it between steps."""
        while self._queued and (is_notable := self._queued[0][0].is_notable) is not None:
            _, step_batches = self._queued.popleft()
            for batch in step_batches.batches:
                self._undecided.hand_on(batch)
            self._copy_and_let_go(step_batches, is_notable)
        if raised := self._current:  # such a step is worth a look
            self._current = None
            self._copy_and_let_go(raised, is_notable=True)

    def _reads_ahead(self) -> bool:
        """A loop that prefetches takes more for its first step, and never steps on its latest."""
        if self._fetched and len(self._fetched_for) < 2:
            self._fetched_for.append(self._fetched)
        self._fetched = 0
        return len(self._fetched_for) == 2 and self._fetched_for[0] > self._fetched_for[1]

    def _copy_and_let_go(self, step_batches: StepBatches, is_notable: bool) -> None:
        """Another thread cannot safely read the program's own arrays, which it may resize."""
        try:
            if is_notable and (self._is_diagnosed or step_batches.saves_incidents):
                for batch in step_batches.batches:
                    self._keep_evidence(batch)
            elif self._is_diagnosed and step_batches.number <= SAMPLED_STEPS:
                last = step_batches.batches[-1]
                last.copy = last.contents and last.contents.copy(ORDINARY_BYTES)
            if self._is_diagnosed and (
                is_notable or step_batches.number <= _STEPS_SEARCHED_FOR_EMPTY_ROWS
            ):
                for batch in step_batches.batches:
                    batch.find_empty_rows(is_traced=is_notable)
        except (
            Exception
        ) as error:  # such as no memory. The finding will say that the batch was gone
            raise_if_programs(error)
        finally:
            for batch in step_batches.batches:
                batch.let_go()
            step_batches.is_settled = True

    def _keep_evidence(self, batch: Batch) -> None:
        batch.find_underlying()
        if not (contents := batch.contents) or contents.bytes > _LARGEST_COPY:
            return
        waiting = [kept.bytes for kept in self._copies]
        if len(waiting) < _MIN_BATCHES or sum(waiting) + contents.bytes <= MAX_BYTES:
            batch.copy = contents.copy(math.inf)
            self._copies.add(batch.copy)

    def _accumulate(self, batch: Batch, contents: Contents) -> None:
        if self._accumulated is None:
            self._accumulated = _HeldBatches()
            self._accumulated.add(self._coming[0])
        self._accumulated.note_later_batch(contents)
        self._accumulated.add(batch)
        self._coming.append(batch)
        del self._coming[:-MAX_BATCHES_A_STEP]

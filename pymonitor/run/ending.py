"""Records a crash, and looks at the step that the program ended in."""

from pymonitor.capture import in_hand
from pymonitor.diagnosis.ending import is_out_of_memory
from pymonitor.outputs.attempt import fail_latest, failure_in, has_any_begun, text_of
from pymonitor.run.messages import Messages
from pymonitor.run.optimizers import Optimizers
from pymonitor.run.unfinished import explain_unfinished
from pymonitor.telemetry.writer import wait_for_closing_writers


class Ending:
    def __init__(self, optimizers: Optimizers, messages: Messages) -> None:
        self._optimizers, self._attempt = optimizers, optimizers.attempt
        self._runs, self._thread = optimizers.runs, optimizers.thread
        self._say, self._began = messages.say, messages.began

    def look_at_unfinished_step(self, error: BaseException | None) -> None:
        """`error` is what ended the program."""
        if tracer := self._runs.tracer():
            self._attempt(tracer.stop)
        self._attempt(self._thread.loaders.validation.conclude)
        # An interrupt comes at any point, and often because a device has hung.
        if not isinstance(error, KeyboardInterrupt):
            self._attempt(self._explain_unfinished, error is not None)

    def note_crash(self, error: BaseException) -> None:
        self._attempt(self._record_crash_before_steps, error)
        self._attempt(fail_latest, error, self._began)

    def _record_crash_before_steps(self, error: BaseException) -> None:
        followed = [each for each in self._optimizers.active() if each.is_about_to_begin]
        if not isinstance(failure := failure_in(error), Exception):
            return
        is_first = not has_any_begun(self._began)
        if followed or (is_first and is_out_of_memory(type(failure).__name__, text_of(failure))):
            pending = [each for one in followed for each in one.pending.batches]
            batches = [each.batch for each in self._thread.loaders.unused() or pending]
            self._runs.record_crash(failure, lambda _: in_hand.describe(failure, batches, 0))

    def _explain_unfinished(self, has_failed: bool) -> None:
        steps = self._optimizers.unfinished_steps()
        unused = self._thread.loaders.unused()
        if not (has_failed or unused or any(step.has_had_backward for step in steps)):
            return
        self._runs.close()
        wait_for_closing_writers()
        trace = tracer.conclude() if (tracer := self._runs.tracer()) else None
        known = [step.diagnosis for step in steps if step.has_older_nonfinite()]
        for step in sorted(steps, key=lambda step: not step.has_had_backward):
            # One that has never stepped may only lie unused beside the one that trains.
            if step.diagnosis in known or (known and not step.diagnosis):
                continue
            way_in = self._runs.options.way_in
            if finding := explain_unfinished(step, unused, trace, has_failed, way_in):
                if step.diagnosis and step.is_leader:
                    step.diagnosis.report(finding)
                    step.diagnosis.findings(may_reread=False)  # which saves and logs it
                else:
                    self._say(f"found a fault. {finding}")
                return

"""The plug-in that brings what the training thread sees to the live diagnosis."""

import math
import threading
from typing import Any

from pymonitor.diagnosis import stopped
from pymonitor.diagnosis.filter import FindingFilter
from pymonitor.diagnosis.live import LiveDiagnosis
from pymonitor.distributed.collectives import job_rank
from pymonitor.events import Observer
from pymonitor.guard.halt import TrainingDiverged
from pymonitor.guard.monitor import Monitor
from pymonitor.outputs.run_files import RunFiles
from pymonitor.records import Finding
from pymonitor.telemetry.close_timeout import DEFAULT_TIMEOUT, deadline_after
from pymonitor.telemetry.output import Output
from pymonitor.telemetry.threads import is_ours


class Diagnosis(Observer):
    activity = "diagnosing the run"

    def __init__(self, monitor: Monitor) -> None:
        self._monitor, settings = monitor, monitor.settings
        self.live = LiveDiagnosis(settings.name, FindingFilter(settings.on_finding, settings.mute))

    def open_outputs(self, may_raise: bool) -> list[Output]:
        guard, files = self._monitor.guard, self._monitor.observers.find(RunFiles)
        folder = files.folder if files and (files.writes or not guard.is_leader) else None
        self.live.settle_in(folder, guard.is_leader, job_rank(guard.optimizer))
        if guard.inner.is_inside_step:  # the program has no wrapper to ask for findings
            self.live.rule_out_rereading()
            if not guard.is_leader:
                self.live.save_for_leader()
        return [self.live]

    def on_batches(self, batches: Any) -> None:
        self.live.step_batches.append(batches)

    def on_error(self, error: BaseException) -> None:
        if isinstance(error, TrainingDiverged):
            guard = self._monitor.guard
            last_step = guard.first_step + guard.steps - 1
            self.live.stop = stopped.describe(error.step or 0, last_step, str(error), error._weight)

    def on_finding(self, finding: Finding) -> None:
        self.live.report(finding)

    def on_new_run(self) -> None:
        self.live.forget_run()

    def flush(self) -> None:
        self.live.findings(may_reread=False)  # which saves them

    def findings(self, reread: bool) -> list[Finding]:
        if is_ours(threading.current_thread()):
            return self.live.findings(may_reread=False)
        recorder = self._monitor.recorder
        recorder.wait_for_verdicts(math.inf)
        if recorder.writer:
            recorder.writer.flush(deadline_after(DEFAULT_TIMEOUT), [self.live])
        return self.live.findings(reread)

"""One of the program's DeepSpeed engines, and the steps that it takes."""

from pymonitor.capture.resuming import AtLoad
from pymonitor.compat import deepspeed
from pymonitor.distributed.collectives import world_size
from pymonitor.guard.monitor import Monitor
from pymonitor.guard.step import Guard
from pymonitor.run import ranks, resuming
from pymonitor.run.engines.guard import EngineGuard
from pymonitor.run.engines.pending import PendingEngineStep
from pymonitor.run.followed import FollowedOptimizer
from pymonitor.run.loaders import Loaders
from pymonitor.run.runs import Runs
from pymonitor.run.watched import ProgramsCall, WatchedOptimizer

# These go by each parameter's `grad`, which ZeRO empties.
_NEED_WHOLE_GRADIENTS = ("no_gradient", "not_in_optimizer", "stale_gradients")


def describe_failure(error: Exception) -> str:
    what = f"in this version ({error!r:.200})"
    what = str(error) if isinstance(error, deepspeed.Unsupported) else what
    return f"cannot measure DeepSpeed {what}, so it neither records nor guards these steps."


class WatchedEngine(WatchedOptimizer):
    """`optimizer` is the one inside the engine, which has the rates and the state."""

    is_stepped_by_engine = True

    def __init__(self, followed: FollowedOptimizer, pending: PendingEngineStep, runs: Runs) -> None:
        super().__init__(followed, runs)
        self.pending, self._engine, self.guards = pending, pending.engine, False

    def fingerprint(self) -> str:
        """Of the master weights, so that a resume that has lost the optimizer's state is known."""
        masters = [master for master in self._engine.masters() if master is not None]
        return resuming.fingerprint_of([], [{"step": self._engine.steps}], masters)

    def _begin(self) -> Monitor | None:
        engine, runs = self._engine, self._runs
        engine.check_supported(world_size())
        self._read_gradients()  # before there is a folder, in case they cannot be found
        if runs.options.guards:
            runs.say(
                "guards nothing under DeepSpeed, which clips, skips and steps by itself. It only "
                "watches."
            )
        at_load = (self.at_load or AtLoad.of(self.optimizer)) if engine.steps else None
        start = self._start(at_load)._replace(step=engine.steps)
        mute = _NEED_WHOLE_GRADIENTS if engine.is_partitioned else ()
        return runs.begin(self.followed, self._make_guard, self._initial, start, mute)

    def _make_guard(self, key: str) -> Guard:
        parameters = self.pending.parameters
        layout = parameters.names, [param.shape for param in parameters.tensors]
        agreement = ranks.meet(key, lambda: layout, is_stage=False)
        if agreement is ranks.RankAgreement.MISSING:
            raise deepspeed.Unsupported(
                "unless every rank is watched, as by `torchrun -m pymonitor run`"
            )
        if agreement is not ranks.RankAgreement.ALIKE:
            raise deepspeed.Unsupported("where the ranks hold different parameters")
        self._runs.trace(self._engine.model)
        return EngineGuard(self.optimizer, self.pending, self._runs.options.way_in)

    def _record(
        self, monitor: Monitor, call: ProgramsCall | None, loaders: Loaders, overflowed: bool
    ) -> bool:
        self._read_gradients()
        scaling = {"grad_scale": self._engine.loss_scale()}
        monitor.step(self._loss(None), scaling, call, self._amendments())
        self._say_if_no_loader(loaders, monitor.guard.is_leader)
        self._runs.note_step(monitor)
        return False

    def _read_gradients(self) -> None:
        if self._engine.is_partitioned:
            self.pending.parameters.shares = self._engine.gradients()

    def _give_up(self, error: Exception) -> None:
        self.followed.is_active = False
        if self.monitor:
            self.monitor.guard.leave_ranks()
        self._runs.say(describe_failure(error))

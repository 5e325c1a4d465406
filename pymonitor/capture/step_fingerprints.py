"""The plug-in that gives each step its fingerprint, by which `pymonitor diff` compares runs."""

import math
import operator
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from pymonitor.backends.fingerprint import UNSEEN_BATCH, StepFingerprint, detail_interval
from pymonitor.backends.measurement import StepInputs
from pymonitor.capture import model_description
from pymonitor.capture.batches import StepBatches
from pymonitor.capture.digests import RandomState, digest_batches
from pymonitor.events import Observer
from pymonitor.formats.fingerprints import WEIGHTS, SavedState
from pymonitor.guard.monitor import Monitor
from pymonitor.outputs.fingerprints_file import BetweenSteps, FingerprintsFile
from pymonitor.telemetry.output import Output
from pymonitor.torch_internals import is_wrapper_subclass, local_tensors

# All the weights and the optimizer's state are read on one in so many of the detailed steps.
_STATE_INTERVAL = 100
# On every step, so much of one parameter and its state is. It finds the step at which a resume
# began, and tells a lost state from lost weights, wherever the other run may have saved.
_SAMPLED_ELEMENTS = 4096
# Adam has four with AMSGrad. More would not fit the ring's records.
_MAX_STATE_NAMES = 6
# A resume shows in the gradients of its first step, or through the update in those of its second.
_STEPS_AFTER_A_CHECKPOINT = 2
# Some programs ask for a state_dict on every step. After so many, they must be this far apart.
_FREE_CHECKPOINTS, _CHECKPOINT_INTERVAL = 64, 20
_LOSSES_SEARCHED = 2


class StepFingerprints(Observer):
    activity = "taking the steps' fingerprints"

    def __init__(self, monitor: Monitor) -> None:
        self._monitor, self._guard = monitor, monitor.guard
        self._between, self._random = BetweenSteps(), RandomState()
        self._writes = self._is_loaded = False
        self._batch, self._micro_batches = UNSEEN_BATCH, 0
        self._described: object = None  # the names of the parameters, as one object
        self._precision: str | None = None
        self._losses = self._checkpoints = 0
        self._last_checkpoint = self._detailed_until = -1
        self._values: list[object] = []  # of the groups, when their settings were last read
        self._settings: dict[str, Any] = {}
        self._sampled: int | None = None  # the parameter's number

    def open_outputs(self, may_raise: bool) -> list[Output]:
        files = self._monitor.plug_in("files")
        self._writes = files.writes
        return [FingerprintsFile(files.folder, self._between)] if files.writes else []

    def on_loss(self, loss: object) -> None:
        if (
            self._losses < _LOSSES_SEARCHED
            and isinstance(loss, Tensor)
            and loss.grad_fn is not None
        ):
            self._losses += 1
            precision = model_description.precision_of(loss, self._guard.model.parameters)
            if self._precision in (None, "float32") and precision not in (None, self._precision):
                self._precision = precision
                if self._between.model:
                    self._between.model = self._between.model | {"precision": precision}

    def on_batches(self, batches: StepBatches) -> None:
        self._batch, self._micro_batches = digest_batches(batches.batches), len(batches.batches)

    def on_load(self, step: int) -> None:
        self._is_loaded = True

    def on_save(self, step: int) -> None:
        monitor, guard = self._monitor, self._guard
        is_open = self._writes and monitor.has_stepped and monitor.recorder.writer
        # What was loaded since the latest step may belong to another step, or to another run.
        if (
            is_open
            and not monitor.is_loaded
            and step != self._last_checkpoint
            and self._may_read_checkpoint(step)
        ):
            columns, tensors = self._list_state()
            self._between.saves.append(
                SavedState(step, columns, guard.backend.read_fingerprints(tensors))
            )

    def before_step(self, step: StepInputs) -> None:
        step.batch_digest, self._batch = self._batch, UNSEEN_BATCH
        if not self._writes:  # the other ranks add their batches and gradients to the message
            return
        number, parameters = step.number, self._guard.model.parameters
        interval = detail_interval(number, len(parameters.names))
        reads_state = number % (_STATE_INTERVAL * interval) == 0
        is_loaded, self._is_loaded = self._is_loaded, False
        if is_new := parameters.names is not self._described:
            self._describe()
        if is_new or is_loaded:
            reads_state = self._may_read_checkpoint(number) or reads_state
        is_near_checkpoint = number < self._detailed_until
        step.facts.fingerprint = taken = StepFingerprint(
            is_near_checkpoint or number % interval == 0,
            self._between.model,
            self._read_settings(),
            self._random.read(
                parameters.device, is_near_checkpoint or number % _STATE_INTERVAL == 0
            ),
            self._micro_batches,
            is_loaded,
        )
        step.state = []
        if self._sampled is not None:
            names, step.state = self._list_sample(parameters.tensors[self._sampled])
            taken.sample = self._sampled, names
        if reads_state:
            taken.columns, tensors = self._list_state()
            step.state += tensors

    def _may_read_checkpoint(self, step: int) -> bool:
        interval = _CHECKPOINT_INTERVAL * detail_interval(
            step, len(self._guard.model.parameters.names)
        )
        if self._checkpoints >= _FREE_CHECKPOINTS and abs(step - self._last_checkpoint) < interval:
            return False
        self._checkpoints += 1
        self._last_checkpoint, self._detailed_until = step, step + _STEPS_AFTER_A_CHECKPOINT
        return True

    def _describe(self) -> None:
        guard, parameters = self._guard, self._guard.model.parameters
        ranks = 1 if guard.ranks.group is None else guard.ranks.group.size()
        model = model_description.describe_model(guard.optimizer, parameters, ranks)
        self._between.model = model | {"guarded": guard.enforces, "precision": self._precision}
        self._described, self._values = parameters.names, []
        # A matrix, since the gradient of some biases is only rounding, which Adam magnifies.
        trained = [
            (p.grad is None, p.ndim < 2, p.numel(), number)
            for number, p in enumerate(parameters.tensors)
            if not is_lazy(p) and p.numel() and not p.is_sparse
        ]
        self._sampled = min(trained)[-1] if trained else None

    def _read_settings(self) -> dict[str, Any]:
        groups = self._guard.optimizer.param_groups
        # A scheduler changes the rate on every step, and `==` could read a device.
        values = [value for group in groups for name, value in group.items() if name != "lr"]
        if len(values) != len(self._values) or not all(map(operator.is_, values, self._values)):
            self._values = values
            if (settings := model_description.read_settings(groups)) != self._settings:
                self._settings = settings
        return self._settings

    def _list_sample(self, param: Tensor) -> tuple[tuple[str, ...], list[Tensor | None]]:
        """Whatever in the state is no tensor counts as absent."""
        state = self._guard.optimizer.state.get(param)
        if type(state) is not dict or len(state) > _MAX_STATE_NAMES:
            state = dict(list(_tensors_in(state).items())[:_MAX_STATE_NAMES])
        tensors = [param, *state.values()]
        if self._guard.model.parameters.has_dtensors:
            tensors = local_tensors(tensors)
        if param.numel() > _SAMPLED_ELEMENTS:
            tensors = list(map(_first_rows, tensors))
        return (WEIGHTS, *state), tensors

    def _list_state(self) -> tuple[tuple[str, ...], list[Tensor | None]]:
        params, state = self._guard.model.parameters.tensors, self._guard.optimizer.state
        states = [_tensors_in(state.get(param)) for param in params]
        names = sorted({name for each in states for name in each})[:_MAX_STATE_NAMES]
        weights = [None if is_lazy(param) else param for param in params]
        tensors = [*weights, *(each.get(name) for name in names for each in states)]
        return (WEIGHTS, *names), local_tensors(tensors)


def _tensors_in(state: object) -> dict[str, Tensor]:
    items = state.items() if isinstance(state, dict) else ()
    return {name: value for name, value in items if isinstance(value, Tensor) and type(name) is str}


def _first_rows(tensor: object) -> Tensor | None:
    if not isinstance(tensor, Tensor) or is_wrapper_subclass(type(tensor)) or tensor.is_sparse:
        return None  # as if quantized, and it may not allow a slice
    if tensor.numel() <= _SAMPLED_ELEMENTS:
        return tensor
    return tensor.detach()[: max(1, _SAMPLED_ELEMENTS // math.prod(tensor.shape[1:]))]

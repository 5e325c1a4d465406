"""What a check may see of the loop. See Note [Checks of the loop]."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from pymonitor.backends.measurement import StepInputs
from pymonitor.capture.hooks import Hooks
from pymonitor.checks.loop.helpers import torch_internals
from pymonitor.checks.loop.helpers.modes import is_training
from pymonitor.diagnosis.finding import counted
from pymonitor.model import naming
from pymonitor.model.table import MeasuredModel
from pymonitor.records import Finding

# Steps between looks, and the steps that confirm a suspicion. Together they stay under 20.
INTERVAL, FOLLOW_UP = 16, 3
_NAMES_IN_EVIDENCE = 32

LoopCheck = Generator[int, None, None]


class Reports(Protocol):
    facts_at_end: dict[str, Any]

    @property
    def latest_findings(self) -> Sequence[Finding]: ...
    def note(self, step: int, facts: dict[str, Any]) -> None: ...
    def report(self, finding: Finding) -> None: ...
    def withdraw(self, finding: Finding) -> None: ...


class Loop:
    inputs: StepInputs  # of the step that is beginning. A check may add to their facts.

    def __init__(
        self, optimizer: Optimizer, model: MeasuredModel, reports: Reports, was_training: bool
    ) -> None:
        self.optimizer, self.parameters, self.reports = optimizer, model.parameters, reports
        self._model = model
        self.was_training = was_training or is_training(self.module)  # at some earlier time
        self.step = 0  # as the records number it
        self.age = 0  # steps since the checks began, which a checkpoint does not change
        self.is_on_old_model = False  # once that is known, which explains a lack of gradients
        self.on_loss: Callable[[object], None] | None = None
        self.after_update: Callable[[], None] | None = None
        self._hooks: dict[str, Hooks] = {}
        self._versions: tuple[int, list[int | None]] = -1, []

    @property
    def module(self) -> nn.Module | None:
        """A copy of a wrapper has only an outline of its model. A check must not keep it."""
        return module if isinstance(module := self._model.module, nn.Module) else None

    @property
    def until_next_look(self) -> int:
        return INTERVAL - self.age % INTERVAL

    def gradient_versions(self) -> list[int | None]:
        """Side by side with `parameters.tensors`, and `None` where there is no gradient."""
        if self._versions[0] != self.age:
            self._versions = self.age, torch_internals.gradient_versions(self.parameters.tensors)
        return self._versions[1]

    def trained(self) -> list[Tensor]:
        """The optimizer's parameters that have a gradient."""
        pairs = zip(self.parameters.tensors, self.gradient_versions(), strict=True)
        return [param for param, version in pairs if version is not None]

    def named_modules(self) -> list[tuple[str, nn.Module]]:
        return naming.named_modules(self.module)

    def names_by_id(self) -> dict[int, str]:
        """Of the model's parameters and the optimizer's."""
        named = () if self.module is None else naming.unwrapped(self.module).named_parameters()
        names = {id(param): naming.clean_name(name) for name, param in named}
        taken = set(names.values())
        for param, name in self.parameters.name_of.items():
            names.setdefault(id(param), f"the former {name}" if name in taken else name)
        return names

    def hooks(self, owner: str) -> Hooks:
        self._hooks[owner] = Hooks()
        return self._hooks[owner]

    def remove_hooks(self) -> None:
        """The checks go on without them until they next add some."""
        for hooks in list(self._hooks.values()):
            hooks.remove()


def describe(names: Sequence[str], noun: str = "parameter") -> str:
    *others, last = [*names[:3], counted(len(names) - 3, f"more {noun}")] if names[3:] else names
    return f"{', '.join(others)} and {last}" if others else last


def first_of(names: Sequence[str]) -> list[str]:
    return list(names[:_NAMES_IN_EVIDENCE])

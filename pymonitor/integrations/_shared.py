"""What the integrations ask of a wrapper."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import wrapt
from torch import Tensor, distributed, nn
from torch.optim import Optimizer

from pymonitor.backends.scalars import Scalar
from pymonitor.distributed.collectives import world_size
from pymonitor.guard.settings import Settings
from pymonitor.optimizer import MonitoredOptimizer


def adopt(optimizer: Optimizer, model: nn.Module, settings: Settings) -> MonitoredOptimizer:
    """Wraps the optimizer, or adds the settings to its wrapper. A trainer's ranks share a model."""
    if not isinstance(optimizer, MonitoredOptimizer):
        optimizer = MonitoredOptimizer(optimizer, model, **settings._asdict())
    elif (merged := optimizer._settings.merge(settings)) != optimizer._settings:
        _set_up_again(optimizer, model, merged)
    if optimizer._guard.process_group is None and world_size() > 1:
        optimizer._guard.process_group = distributed.group.WORLD
    return optimizer


def _set_up_again(wrapper: MonitoredOptimizer, model: nn.Module, settings: Settings) -> None:
    """In place, since the program and its schedulers hold the wrapper."""
    state, inner, own_model = wrapper.state_dict(), wrapper._inner, wrapper._guard.model.module
    wrapper.close()
    model = own_model if isinstance(own_model, nn.Module) else model
    MonitoredOptimizer.__init__(wrapper, inner, model, **settings._asdict())
    wrapper.load_state_dict(state)


def limit_coming_step(optimizer: MonitoredOptimizer, max_norm: float) -> None:
    """Takes the place of a trainer's own clipping, which would spread a NaN and hide a spike."""
    optimizer._guard.pending.max_norm = float(max_norm)


def observe(optimizer: MonitoredOptimizer, loss: Scalar, graphs: Iterable[Tensor]) -> None:
    """Trainers report a detached loss, while the checks of the loop walk what went to backward."""
    optimizer._guard.pending.observe(loss, None)
    for graph in graphs:
        optimizer._recorder.note_loss(graph)


class FollowedLoader(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """The loader in all respects, except that `begin_pass` makes its iterators."""

    def __init__(self, loader: Any, begin_pass: Callable[[Any], Iterator[Any]]) -> None:
        super().__init__(loader)
        self._self_begin_pass = begin_pass  # wrapt keeps names like this on the proxy

    def __iter__(self) -> Iterator[Any]:
        return self._self_begin_pass(self.__wrapped__)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return unwrap, (self.__wrapped__,)

    def __copy__(self) -> Any:
        return copy.copy(self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)


def unwrap(loader: Any) -> Any:
    return loader.__wrapped__ if type(loader) is FollowedLoader else loader

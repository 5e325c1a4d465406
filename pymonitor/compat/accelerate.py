"""What we know of Accelerate's insides."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_LOADERS = "accelerate.data_loader"
# To know which batch is the last, each of these runs a plain loader one batch ahead.
_PREPARED = ("DataLoaderShard", "DataLoaderDispatcher")


def tell_of_overflow(step: object) -> None:
    """It learns of an overflow from the scaler not calling `step`, which it patches to see."""
    if inspect.isfunction(step) and step.__module__ == "accelerate.optimizer":
        wrapper = inspect.getclosurevars(step).nonlocals.get("accelerated_optimizer")
        if wrapper is not None:
            wrapper._accelerate_step_called = False


def optimizer_inside(optimizer: object) -> Any:
    """What was given to `prepare`, or `None`."""
    return getattr(optimizer, "optimizer", None)


def lead_of(consumer: object) -> int:
    """How many batches it fetches from a plain loader before it needs them."""
    kind = type(consumer)
    return int(kind.__module__ == _LOADERS and kind.__name__ in _PREPARED)


def start_if_prepared(loader: Iterable[Any]) -> Iterable[Any]:
    """Its `__iter__` is a generator, so this runs none of it."""
    is_theirs = getattr(getattr(type(loader), "__iter__", None), "__module__", "") == _LOADERS
    return iter(loader) if is_theirs else loader


def loader_behind(iterator: object) -> Any:
    """The prepared loader, if this is an iterator over one that has not been used. Else `None`."""
    if not (inspect.isgenerator(iterator) and iterator.gi_frame):
        return None
    is_unused = inspect.getgeneratorstate(iterator) == inspect.GEN_CREATED
    if is_unused and iterator.gi_frame.f_globals.get("__name__") == _LOADERS:
        owner = inspect.getgeneratorlocals(iterator).get("self")
        return owner if type(owner).__name__ in _PREPARED else None
    return None


def gives_whole_batches(loader: Any) -> bool:
    """Otherwise the first rank fetches for all, and hands each a slice."""
    return not hasattr(loader, "slice_fn") or loader.state.num_processes == 1


def batches_to_skip(loader: Any) -> int:
    return int(loader.skip_batches)


@contextlib.contextmanager
def plain_pass_begun_by(loader: Any, begin: Callable[[Any], Iterator[Any]]) -> Iterator[None]:
    """For the first fetch, in which it sets the epoch and the seeds, and starts the plain one."""
    base = loader.base_dataloader

    def begin_once() -> Iterator[Any]:
        del vars(base)["__iter__"]  # before any worker is forked
        return begin(base)

    vars(base)["__iter__"] = begin_once  # it asks for the method by name
    try:
        yield
    finally:
        vars(base).pop("__iter__", None)

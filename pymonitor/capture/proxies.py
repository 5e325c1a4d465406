"""What we put in the place of the program's own objects and methods. It imports no torch."""

import contextlib
import copy
import operator
from collections.abc import Callable, Iterator
from typing import Any

import wrapt


class Replacements:
    """Attributes of others that we have set. `mock.patch` would import `asyncio` into a program."""

    def __init__(self) -> None:
        self._undoing = contextlib.ExitStack()

    def set(self, owner: Any, name: str, replacement: object) -> None:
        if name in vars(owner):
            self._undoing.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._undoing.callback(delattr, owner, name)
        setattr(owner, name, replacement)

    def undo(self) -> None:
        self._undoing.close()


def reduce_to(value: object) -> tuple[Any, ...]:
    """For a `__reduce__` that gives this in the place of its object, and names nothing of ours."""
    return operator.getitem, ((value,), 0)


class _Proxy(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A copy or a pickle of it is one of the plain object."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return reduce_to(self.__wrapped__)

    def __copy__(self) -> Any:
        return copy.copy(self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)


class FollowedLoader(_Proxy):
    def __init__(self, loader: Any, begin_pass: Callable[[Any], Iterator[Any]]) -> None:
        super().__init__(loader)
        self._self_begin_pass = begin_pass  # wrapt keeps names like this on the proxy

    def __iter__(self) -> Iterator[Any]:
        return self._self_begin_pass(self.__wrapped__)


class FollowedIterator(_Proxy):
    """Programs ask a loader's iterator for its type, its length and its private attributes."""

    def __init__(self, iterator: Any, fetch: Callable[[], Any]) -> None:
        super().__init__(iterator)
        self._self_fetch = fetch

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self._self_fetch()


def unwrap(loader: Any) -> Any:
    return loader.__wrapped__ if type(loader) is FollowedLoader else loader

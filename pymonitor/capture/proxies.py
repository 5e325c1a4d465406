"""What we put in the place of the program's own objects and methods. It imports no torch."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

# Python looks these up on an object's type, so `__getattr__` cannot pass them on.
_SPECIAL_METHODS = (
    *("__len__", "__length_hint__", "__bool__", "__getitem__", "__contains__", "__reversed__"),
    *("__enter__", "__exit__", "__repr__", "__setattr__", "__delattr__", "__reduce_ex__"),
)
_ABSENT = object()


class Replacements:
    """Attributes of others that we have set. `mock.patch` would import `asyncio` into a program.

    Attributes:
        swapped: What the program saw in each place before, and what it sees now.
    """

    def __init__(self) -> None:
        self._undoing = contextlib.ExitStack()
        self.swapped: list[tuple[object, object]] = []

    def set(self, owner: Any, name: str, replacement: object) -> None:
        before, own = getattr(owner, name, None), vars(owner).get(name, _ABSENT)
        self._undoing.callback(_restore, owner, name, own, replacement)
        setattr(owner, name, replacement)
        self.swapped.append((before, getattr(owner, name)))

    def undo(self) -> None:
        self.swapped = []
        self._undoing.close()


def _restore(owner: Any, name: str, original: object, replacement: object) -> None:
    """A library that has since patched the same place keeps its patch, which calls ours."""
    if vars(owner).get(name) is not replacement:
        return
    if original is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, original)


def reduce_to(value: object) -> tuple[Any, ...]:
    """For a `__reduce__` that gives this in the place of its object, and names nothing of ours."""
    return operator.getitem, ((value,), 0)


class _Proxy:
    """It passes for its object, and a copy or a pickle of it is one of that.

    wrapt's has every special method, and programs look for those to learn what they may do.
    """

    __slots__ = ("_pymonitor_call", "_pymonitor_object")

    def __new__(cls, wrapped: Any, call: Callable[..., Any]) -> Any:
        names = tuple(name for name in _SPECIAL_METHODS if hasattr(type(wrapped), name))
        proxy: Any = object.__new__(_with_methods(cls, names))  # type: ignore[arg-type]
        object.__setattr__(proxy, "_pymonitor_object", wrapped)
        object.__setattr__(proxy, "_pymonitor_call", call)
        return proxy

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._pymonitor_object.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pymonitor_object, name)


class FollowedLoader(_Proxy):
    """It is made from a loader, and a function that makes an iterator over that."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        return self._pymonitor_call(self._pymonitor_object)  # type: ignore[no-any-return]


class FollowedIterator(_Proxy):
    """It is made from an iterator, and a function that fetches the next item of that."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self._pymonitor_call()


def unwrap(loader: Any) -> Any:
    return loader._pymonitor_object if issubclass(type(loader), FollowedLoader) else loader


@functools.cache
def _with_methods(base: type, names: tuple[str, ...]) -> type:
    def forward(name: str) -> Callable[..., Any]:
        return lambda proxy, *args: getattr(proxy._pymonitor_object, name)(*args)

    return type(base.__name__, (base,), {"__slots__": (), **{n: forward(n) for n in names}})

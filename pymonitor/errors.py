"""Tells our own failures, which must not reach a program, from the program's exceptions.

Python runs a signal's handler in the middle of whatever code it interrupts, so the `TimeoutError`
of a program's alarm can come out of any line of ours. Whoever catches `Exception` or `OSError` on
the program's thread calls `raise_if_programs` first.
"""

import contextlib
import itertools
import signal
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any


def raise_if_programs(error: BaseException) -> None:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    installed = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    for interrupted, frame in itertools.pairwise(frames):
        # Either sign can be missing, as a handler may replace itself, or delete its arguments.
        if frame.f_code in installed or _has_handlers_arguments(frame, interrupted):
            raise error


@contextlib.contextmanager
def suppress_ours(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise_if_programs(error)


def _code_of(handler: Any) -> object:
    handler = getattr(handler, "func", handler)  # of a partial
    method = getattr(type(handler), "__call__", None)  # noqa: B004 (of a callable object)
    return getattr(handler, "__code__", None) or getattr(method, "__code__", None)


def _has_handlers_arguments(frame: FrameType, interrupted: FrameType) -> bool:
    values: list[object] = []
    for value in frame.f_locals.values():
        values += value if type(value) is tuple else (value,)  # as in `*args`
    return any(
        type(number) is int and given is interrupted for number, given in itertools.pairwise(values)
    )

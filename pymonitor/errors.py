"""Tells our own failures, which must not reach a program, from the program's exceptions.

Python runs a signal's handler in the middle of whatever code it interrupts, so the `TimeoutError`
of a program's alarm can come out of any line of ours. Whoever catches `Exception` on the program's
thread calls `raise_if_programs` first.
"""

import itertools
import traceback
from types import FrameType


def raise_if_programs(error: BaseException) -> None:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    if any(itertools.starmap(_is_signal_handler, itertools.pairwise(frames))):
        raise error


def _is_signal_handler(interrupted: FrameType, frame: FrameType) -> bool:
    """By its arguments, since a handler may be any callable, and may have replaced itself."""
    values: list[object] = []
    for value in frame.f_locals.values():
        values += value if type(value) is tuple else (value,)  # as in `*args`
    return any(
        type(number) is int and given is interrupted for number, given in itertools.pairwise(values)
    )

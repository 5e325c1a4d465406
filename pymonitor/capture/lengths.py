"""A loader's length, where asking for it cannot change the epoch."""

from typing import Any

from pymonitor.errors import raise_if_programs

_LIBRARIES = ("builtins", "torch", "accelerate", "datasets", "numpy")
_SAMPLERS = ("batch_sampler", "sampler")


def length_of(loader: Any, may_ask_dataset: bool) -> int | None:
    """A program's own `__len__` may count batches by drawing them, or do anything else.

    That of its data set is asked only for a bar, which would otherwise seldom have a total.
    """
    parts = _SAMPLERS if may_ask_dataset else (*_SAMPLERS, "dataset", "data_source")
    try:
        return len(loader) if _has_plain_length(loader, parts) else None
    except Exception as error:  # such as a data set that cannot tell
        raise_if_programs(error)
        return None


def _has_plain_length(sized: object, parts: tuple[str, ...]) -> bool:
    method = getattr(type(sized), "__len__", None)
    if method is None or getattr(method, "__module__", "builtins").split(".")[0] not in _LIBRARIES:
        return False
    inner = (getattr(sized, name, None) for name in parts)
    return all(part is None or _has_plain_length(part, parts) for part in inner)

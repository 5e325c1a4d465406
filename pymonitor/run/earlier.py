"""What a program has made or bound before a block of `watch`, and keeps after it."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from torch.optim import Optimizer

from pymonitor.model.search import instances_of, with_subclasses
from pymonitor.user_code import Owner, owner_of


def optimizers() -> list[Optimizer]:
    """Those that torch has set up, unlike a trainer's proxy for one."""
    return [each for each in _optimizers_and_proxies() if "_optimizer_step_pre_hooks" in vars(each)]


def rebind(swaps: Iterable[tuple[object, object]]) -> None:
    """Puts the second function of each pair wherever the program has kept the first.

    A cell may have imported `clip_grad_norm_` by name. A scheduler and Accelerate each keep the
    optimizer's `step` in a closure, which they leave on the optimizer or on their proxy for it.
    """
    by_id = {id(old): new for old, new in swaps if isinstance(old, FunctionType)}

    def swapped(value: Any) -> Any:
        if type(value) is MethodType and id(value.__func__) in by_id:
            return MethodType(by_id[id(value.__func__)], value.__self__)  # type: ignore[arg-type]
        return by_id.get(id(value), value)

    tables = [vars(each) for each in _optimizers_and_proxies()]
    kept = [each for table in tables for each in list(table.values()) if type(each) is FunctionType]
    closures = [each for each in kept if id(each) not in by_id]
    for table in (*_users_globals(), *tables, *map(vars, closures)):
        table.update({k: new for k, old in list(table.items()) if (new := swapped(old)) is not old})
    cells: list[CellType] = [cell for each in closures for cell in each.__closure__ or ()]
    for cell in cells:
        with contextlib.suppress(ValueError):  # it is empty
            cell.cell_contents = swapped(cell.cell_contents)


def _optimizers_and_proxies() -> list[Any]:
    return instances_of(with_subclasses(Optimizer))


def _users_globals() -> Iterator[dict[str, Any]]:
    for name, module in list(sys.modules.items()):
        # Not by `getattr`, which would load a lazy module.
        with contextlib.suppress(AttributeError):
            table = object.__getattribute__(module, "__dict__")
            file = table.get("__file__")
            if name == "__main__" or (type(file) is str and owner_of(file) is Owner.USER):
                yield table

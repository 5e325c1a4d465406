"""Marks a scenario as a case of a benchmark, and finds the cases of a folder.

Note [Held-out cases]
A held-out case was written with no sight of the code that it judges, and sized with no guard of
ours. The code was developed on the others, the shaping cases, so they flatter it. Once a held-out
case leads to a change, every case of that benchmark loses its tag.
"""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

from benchmarks.guards.harness import Scenario

# For each set that is reported apart, whether its cases are held out.
IS_HELD_OUT = {"held_out": True, "shaping": False}


@dataclass(frozen=True)
class Case:
    scenario: Scenario
    twin: Scenario | None  # the same run without its fault, unless the fault is its own settings
    is_held_out: bool


_CASES: list[Case] = []


def case(
    *, twin: Scenario | None = None, is_held_out: bool = False
) -> Callable[[Scenario], Scenario]:
    def register(scenario: Scenario) -> Scenario:
        _CASES.append(Case(scenario, twin, is_held_out))
        return scenario

    return register


def modules_in(package: ModuleType) -> list[ModuleType]:
    found = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    return [importlib.import_module(module.name) for module in found]


def cases_in(package: ModuleType, *, is_held_out: bool) -> list[Case]:
    return [
        each
        for module in modules_in(package)
        for each in _CASES
        if each.scenario.__module__ == module.__name__ and each.is_held_out == is_held_out
    ]

"""Describes the public interface: python -m tests.release.interface > FILE"""

import dataclasses
import inspect
import json

import pymonitor


def parameters_of(function):
    def shown(default):
        return type(default).__name__ if dataclasses.is_dataclass(default) else repr(default)

    return [
        [p.name, p.kind.name, None if p.default is p.empty else shown(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def describe():
    """Each public name, with its parameters if it has any."""
    names = {}
    for name in pymonitor.__all__:
        item = getattr(pymonitor, name)
        is_error = inspect.isclass(item) and issubclass(item, Exception)
        names[name] = parameters_of(item) if callable(item) and not is_error else []
        for member in dir(item) if inspect.isclass(item) and not is_error else ():
            value = getattr(item, member)
            is_ours = (getattr(value, "__module__", None) or "pymonitor").startswith("pymonitor")
            if is_ours and not member.startswith("_"):
                is_own = inspect.isfunction(value) and not member.startswith("register_")
                names[f"{name}.{member}"] = parameters_of(value) if is_own else []
    return names


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in describe().items())
    print("{\n" + ",\n".join(lines) + "\n}")

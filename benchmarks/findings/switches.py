"""Imports modules with a switch on each branch, so that one at a time can be turned off.

A branch is the test of an `if`, an operand of `and` or `or`, or an argument of `min` or `max`.
"""

import ast
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any


class Switches:
    """It must be made before any of those modules is imported.

    Attributes:
        names: Of each branch, with its file and line.
        off: The number of the one that is turned off.
        taken: Those whose being off would have changed a value, since this was last cleared.
    """

    def __init__(self, is_wanted: Callable[[str], bool]) -> None:
        self.names: list[str] = []
        self.off: int | None = None
        self.taken: set[int] = set()
        self._is_wanted = is_wanted
        sys.meta_path.insert(0, self)

    def test(self, number: int, value: Any, when_off: bool) -> Any:
        if bool(value) != when_off:
            self.taken.add(number)
        return when_off if number == self.off else value

    def pick(self, first: int, choose: Callable[..., Any], *values: Any) -> Any:
        self.taken.add(first + choose(range(len(values)), key=values.__getitem__))
        return choose(value for number, value in enumerate(values, first) if number != self.off)

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if spec := self._is_wanted(name) and PathFinder.find_spec(name, path):
            spec.loader = _Loader(name, spec.origin, self)
        return spec or None


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, switches: Switches) -> None:
        super().__init__(name, path)
        self._switches = switches

    def exec_module(self, module: Any) -> None:
        path = Path(self.path)
        tree = _Rewriter(path.name, self._switches.names).visit(ast.parse(path.read_text()))
        module._switches = self._switches
        exec(compile(ast.fix_missing_locations(tree), self.path, "exec"), vars(module))


class _Rewriter(ast.NodeTransformer):
    def __init__(self, file: str, names: list[str]) -> None:
        self._file, self._names = file, names

    def visit_If(self, node: Any) -> Any:
        # The operands of an `or` are branches already.
        is_or = isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.Or)
        number = None if is_or else self._number("if", node.test)
        self.generic_visit(node)
        if number is not None:
            node.test = _call("test", number, node.test, ast.Constant(False))
        return node

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        return self.visit_If(node)

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        is_and = isinstance(node.op, ast.And)
        numbers = [self._number("and" if is_and else "or", value) for value in node.values]
        pairs = zip(numbers, map(self.visit, node.values), strict=True)
        node.values = [_call("test", n, value, ast.Constant(is_and)) for n, value in pairs]
        return node

    def visit_Call(self, node: ast.Call) -> Any:
        name = node.func.id if isinstance(node.func, ast.Name) else None
        if name not in ("min", "max") or len(node.args) < 2 or node.keywords:
            return self.generic_visit(node)
        numbers = [self._number(name, value) for value in node.args]
        return _call("pick", numbers[0], node.func, *map(self.visit, node.args))

    def _number(self, kind: str, node: ast.expr) -> int:
        self._names.append(f"{self._file}:{node.lineno} {kind} {ast.unparse(node)}")
        return len(self._names) - 1


def _call(method: str, number: int, *arguments: ast.expr) -> ast.Call:
    function = ast.Attribute(ast.Name("_switches", ast.Load()), method, ast.Load())
    return ast.Call(function, [ast.Constant(number), *arguments], [])

"""Finds the operation that made a node of autograd's, from the node's number.

Each thread numbers its nodes from zero, and a node does not say which thread made it. A GPU's
backward pass has a thread of its own, which makes nodes when it recomputes a checkpoint and under
`create_graph=True`.
"""

import re
import threading
from typing import Any, NamedTuple

from pymonitor import torch_internals
from pymonitor.tracing.sites import Site
from pymonitor.tracing.torch_internals import latest_node_number, number_of

_NODES_OF_A_WRITE = 4  # a write into a view gets further nodes after its own


class Operation(NamedTuple):
    name: str
    site: Site
    node: str | None = None  # of autograd, in the backward pass
    forward: "Operation | None" = None  # of that node
    constant: float | None = None  # a non-finite number among its arguments
    has_empty_input: bool = False


class NodeMakers:
    def __init__(self) -> None:
        self._by_number: dict[int, dict[int, Operation]] = {}  # and then by thread
        self._programs_thread: int | None = None

    def note(self, operation: Operation) -> None:
        """Call it inside the operator. The first operation under a number made that node."""
        thread = threading.get_ident()
        if not torch_internals.is_in_backward():
            self._programs_thread = thread
        makers = self._by_number.setdefault(latest_node_number(), {})
        makers.setdefault(thread, operation)

    def forward_of(self, node: Any, site: Site) -> Operation | None:
        """The operation of the program's that this running node goes back to."""
        # A reentrant checkpoint calls backward() on the thread that has just recomputed it.
        caller = threading.get_ident() if site.has_called_backward else self._programs_thread
        newest = number_of(node)
        for number in range(newest, newest - _NODES_OF_A_WRITE, -1):
            by_thread = self._by_number.get(number, {}).items()
            if makers := [maker for thread, maker in by_thread if thread == caller or maker.node]:
                maker = makers[0] if len(makers) == 1 else _only_one_named_like(node, makers)
                return maker and _as_written(maker)
        return None


def _only_one_named_like(node: Any, makers: list[Operation]) -> Operation | None:
    """No line is better than a wrong one."""
    name = re.sub(r"Backward\d*$", "", node.name()).lower()
    alike = [maker for maker in makers if maker.name.replace("_", "").startswith(name)]
    return alike[0] if len(alike) == 1 else None


def _as_written(maker: Operation) -> Operation | None:
    """The operations of torch's own backward pass have no line but that of their forward."""
    has_line = maker.site.line or maker.site.library_line
    return maker.forward if maker.node and not has_line else maker

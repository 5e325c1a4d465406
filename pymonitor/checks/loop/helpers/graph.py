"""The end of a loss's autograd graph. Its nodes and shapes outlive `backward()`."""

import re
from collections import deque
from typing import Any, NamedTuple

from pymonitor.checks.loop.helpers.torch_internals import shape_of_result

_MAX_NODES = 64  # enough for a loss, and so few that a look costs the same in any model


def kinds(names: str) -> frozenset[str]:
    return frozenset(names.split())


CASTS = kinds("ToCopy Clone Alias")
VIEWS = CASTS | kinds(
    "View UnsafeView ReshapeAlias Squeeze Unsqueeze T Transpose Permute Slice Select Index"
)
SUMS = kinds("Mean Sum")
_ARITHMETIC = kinds("Add Sub Rsub Mul Div Gather Where MaskedFill MaskedSelect")
_NEGATIONS = kinds("Neg Sub Rsub")
_SCALAR = ((), (1,))
_KINDS: dict[type, str] = {}


class Value(NamedTuple):
    """A tensor of the forward pass, as the node that made it and the place among its results."""

    node: Any
    place: int

    @property
    def kind(self) -> str:
        """Such as "Softmax", for torch's own operators."""
        if (kind := _KINDS.get(node_type := type(self.node))) is None:
            match = re.fullmatch(r"(\w+)Backward\d|(AccumulateGrad)", node_type.__name__)
            if not match:
                return ""
            kind = _KINDS[node_type] = match[1] or match[2]
        return kind

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of_result(self.node, self.place)

    @property
    def inputs(self) -> list["Value"]:
        """Those that need a gradient."""
        return [Value(*edge) for edge in self.node.next_functions if edge[0] is not None]

    def first_input(self) -> "Value | None":
        edges = self.node.next_functions
        return Value(*edges[0]) if edges and edges[0][0] is not None else None

    def before(self, passed: frozenset[str]) -> "Value":
        value = self
        while value.kind in passed and (earlier := value.first_input()):
            value = earlier
        return value

    def nearest_parameter(self) -> int | None:
        """Its id."""
        waiting = deque([self])
        for _ in range(_MAX_NODES):
            if not waiting:
                break
            if (value := waiting.popleft()).kind == "AccumulateGrad":
                return id(value.node.variable)
            waiting += value.inputs
        return None


class Term(NamedTuple):
    value: Value
    is_plain: bool  # all its elements count alike
    is_negated: bool  # or may be


class Mistake(NamedTuple):
    code: str
    kind: str
    parameter: int | None  # by id, of the layer whose output is at fault
    shapes: tuple[tuple[int, ...], ...] = ()


def terms_of(loss: Value) -> list[Term]:
    """What the loss is added up from. The walk stops where the network begins."""
    terms, seen = [Term(loss, loss.shape in _SCALAR, False)], {loss.node}
    for value, is_plain, is_negated in terms:
        if (kind := value.kind) in SUMS or kind in VIEWS or kind in ("Neg", "Stack"):
            is_plain &= kind not in ("Slice", "Select", "Index")
        elif kind in _ARITHMETIC or kind == "Sqrt":
            is_plain = is_plain and value.shape in _SCALAR
        elif kind in ("NllLoss", "NllLoss2D"):
            is_plain = False
        else:
            continue
        for earlier in value.inputs:
            if earlier.node not in seen and len(terms) < _MAX_NODES:
                seen.add(earlier.node)
                terms.append(Term(earlier, is_plain, is_negated or kind in _NEGATIONS))
    return terms

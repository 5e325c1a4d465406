"""Follows a non-finite value back from the loss or a gradient to where it began.

The first non-finite value of a step is often an innocent mask. Only one that arrives counts.
A tensor that holds both harmless and harmful ones may be put down to the source of the harmless.
"""

from typing import NamedTuple

from torch import Tensor

from pymonitor.backends.probe import Condition
from pymonitor.tracing.graph import INPUT, Graph, TracedValue

_SOFTMAX = ("softmax", "attention", "logsumexp")
_DISCARDING = ("Where", "MaskedFill", "MaskedSelect", "Index", "NanToNum", "Nansum", "Clamp")
_OPERATIONS_AFTER_A_MASK = 4  # the backward pass of one operation is a few of its own


class Cause(NamedTuple):
    value: TracedValue  # made by the operation to blame
    condition: Condition
    mask: TracedValue | None  # the deliberate infinity that it turned into NaN
    parameter: Tensor | None  # whose gradient it reached, if not the loss
    is_discarded: bool  # the forward pass dropped the result, and backward went through it anyway


class _Path(NamedTuple):
    origin: int
    first_nan: int | None
    first_node: int | None  # its last value in the first node of the backward pass that it met


def find_cause(graph: Graph) -> Cause | None:
    """Call it after the probe has been read."""
    arrivals = [place for place in _ends(graph) if graph.condition(place)]
    if not arrivals:
        return None
    path = _paths_up_to(graph, arrivals[0])[arrivals[0]]
    place, mask = path.origin, None
    if path.first_nan not in (None, place) and _is_mask(graph, place, path.first_nan):
        place, mask = path.first_nan, graph.values[place]
    assert place is not None
    is_discarded = path.first_node is not None and _is_discarded(graph, path.first_node)
    parameter = None if arrivals[0] in graph.losses else graph.gradients.get(arrivals[0])
    return Cause(
        graph.values[place], graph.condition(place) or Condition.NAN, mask, parameter, is_discarded
    )


def _ends(graph: Graph) -> list[int]:
    if graph.gradients:
        return [*graph.losses, *graph.gradients]
    living = sorted(graph.living())
    # What torch.autograd.grad has returned, or with no backward pass, the last result.
    returned = [place for place in living if graph.values[place].operation.node]
    return [*graph.losses, *returned] or [len(graph.values) - 1][: len(graph.values)]


def _paths_up_to(graph: Graph, last: int) -> dict[int, _Path]:
    paths: dict[int, _Path] = {}

    def suspicion(parent: int) -> tuple[int, bool, int]:
        """A NaN spreads for certain, and an accident is likelier than a mask."""
        origin = paths[parent].origin
        return graph.condition(parent) or 0, not _may_be_meant(graph, origin), -origin

    for place, value in enumerate(graph.values[: last + 1]):
        if not (condition := graph.condition(place)):
            continue
        # An infinity does not come from a NaN.
        parents = [
            p for p in value.parents if p in paths and (graph.condition(p) or 0) <= condition
        ]
        path = paths[max(parents, key=suspicion)] if parents else _Path(place, None, None)
        if path.first_nan is None and condition is Condition.NAN:
            path = path._replace(first_nan=place)
        met = value if path.first_node is None else graph.values[path.first_node]
        if value.operation.node and value.operation.forward is met.operation.forward:
            path = path._replace(first_node=place)
        paths[place] = path
    return paths


def _may_be_meant(graph: Graph, place: int) -> bool:
    operation = graph.values[place].operation
    is_written_in = operation.constant is not None or operation.name == INPUT
    return is_written_in and graph.condition(place) is Condition.INFINITE


def _is_mask(graph: Graph, origin: int, first_nan: int | None) -> bool:
    operation = graph.values[origin].operation
    if operation.constant is not None:
        return "fill" in operation.name or operation.name in ("full", "full_like", "scalar_tensor")
    # An infinite input may be bad data. Just before a softmax, it or a logarithm is a mask.
    turning = graph.values[first_nan or origin].operation.name
    return operation.name in (INPUT, "log") and any(word in turning for word in _SOFTMAX)


def _is_discarded(graph: Graph, place: int) -> bool:
    """Whether a zero from `where` or a mask, a few operations earlier, was made into NaN here."""
    if graph.condition(place) is not Condition.NAN:
        return False
    places = {place}
    for _ in range(_OPERATIONS_AFTER_A_MASK):
        places = {
            p for at in places for p in graph.values[at].parents if graph.values[p].operation.node
        }
        if any((graph.values[p].operation.node or "").startswith(_DISCARDING) for p in places):
            return True
    return False

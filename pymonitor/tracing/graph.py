"""Records which operation made each floating-point value, and from which others."""

import functools
import math
import threading
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pymonitor import pytree, torch_internals
from pymonitor.backends.probe import Condition, Probe
from pymonitor.errors import raise_if_programs
from pymonitor.model.views import MEASURABLE
from pymonitor.tracing.nodes import NodeMakers, Operation
from pymonitor.tracing.sites import current_site, is_called_from
from pymonitor.tracing.torch_internals import (
    SEEDING_OF_BACKWARD,
    RemovableDispatchMode,
    running_node,
    written_arguments,
)

# Stand-ins for an operator's name.
INPUT, PART, UNWRITTEN = "input", "part of a tensor", "empty"
# They take nothing but the shape of their first argument.
_IGNORING_THE_FIRST = ("copy", "fill", "zero", "normal", "uniform", "bernoulli", "exponential")


class TracedValue(NamedTuple):
    operation: Operation
    parents: tuple[int, ...]  # places in `Graph.values`
    check: int | None  # its place in the probe, or `None` if it is known to be finite
    dtype: torch.dtype
    source: "weakref.ref[Tensor] | None" = None  # of an input
    reader: str | None = None  # the first operator to use an input


class _Memory(NamedTuple):
    """What is known of one storage."""

    owner: "weakref.ref[Any]"
    writers: tuple[int, ...]  # the values that it holds, of which the last is the newest
    region: tuple[int, int] | None  # the address and length of that one
    is_filled: bool  # by that one alone
    allocation: Operation | None = None  # if it began as `empty`


class _Operator(NamedTuple):
    name: str
    is_view: bool
    written: list[tuple[int, str]]
    ignores_first: bool


class Graph(RemovableDispatchMode):
    """It holds no tensor, so tracing takes no memory from the model."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_paused = False
        self.failure: Exception | None = None
        self._lock = threading.Lock()  # each device has a thread of its own for backward
        self.clear()

    def clear(self) -> None:
        self.probe = Probe()
        self.values: list[TracedValue] = []
        self.losses: list[int] = []
        self.gradients: dict[int, Tensor] = {}  # to their parameters
        self._memories: dict[int, _Memory] = {}
        self._makers = NodeMakers()

    def condition(self, place: int) -> Condition | None:
        check = self.values[place].check
        return Condition.FINITE if check is None else self.probe.conditions[check]

    def living(self) -> list[int]:
        return [
            m.writers[-1] for m in self._memories.values() if m.writers and m.owner() is not None
        ]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(torch_internals.is_wrapper_subclass, types)):
            return NotImplemented  # it comes back as the tensors inside
        operator, node = _describe(func), running_node()
        is_accumulating = node is not None and hasattr(node, "variable")
        if self.is_paused or self.failure or (operator.is_view and not is_accumulating):
            return func(*args, **kwargs)
        try:
            with self._lock:
                operation, parents = self._before(operator, node, args, kwargs)
                if is_accumulating:
                    self.gradients.update(dict.fromkeys(parents, node.variable))
        except Exception as error:  # a trace must not be what ends a run
            raise_if_programs(error)
            self.failure = error
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        try:
            if not operator.is_view:
                written = [args[i] if i < len(args) else kwargs.get(n) for i, n in operator.written]
                with self._lock:
                    self._after(operation, parents, _tensors_in([*written, result]))
        except Exception as error:
            raise_if_programs(error)
            self.failure = error
        return result

    def _before(
        self, operator: _Operator, node: Any, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Operation, tuple[int, ...]]:
        site = current_site(is_in_backward=node is not None)
        read = [*args[operator.ignores_first :], *(v for k, v in kwargs.items() if k != "out")]
        constant = next((a for a in read if type(a) is float and not math.isfinite(a)), None)
        inputs = _tensors_in(read)
        operation = Operation(
            operator.name,
            site,
            constant=constant,
            has_empty_input=not all(map(Tensor.numel, inputs)),
        )
        # Activation checkpointing runs a part of the forward pass again, inside a node.
        if node is not None and not site.is_checkpointed:
            forward = self._makers.forward_of(node, site)
            operation = operation._replace(node=node.name(), forward=forward)
        if not operation.node or torch.is_grad_enabled():
            self._makers.note(operation)
        if operator.name == "ones_like" and is_called_from(SEEDING_OF_BACKWARD):
            self.losses += [self._read(loss, operation) for loss in _tensors_in(args[:1])]
        return operation, tuple([self._read(t, operation) for t in inputs if t.numel()])

    def _after(self, operation: Operation, parents: tuple[int, ...], outputs: list[Tensor]) -> None:
        for tensor in {id(tensor): tensor for tensor in outputs if tensor.numel()}.values():
            owner, memory = self._memory_of(tensor)
            if "empty" in operation.name:  # its values mean nothing until they are written
                self._memories[id(owner)] = _Memory(weakref.ref(owner), (), None, False, operation)
                continue
            place = self._add(
                TracedValue(operation, parents, self.probe.check(tensor), tensor.dtype)
            )
            self._remember(tensor, owner, memory, place)

    def _read(self, tensor: Tensor, reader: Operation) -> int:
        """The value in this tensor. One that no operation has made as such is checked now."""
        owner, memory = self._memory_of(tensor)
        if memory and memory.region:
            region = _region_of(tensor)
            if region == memory.region or (memory.is_filled and region[1] >= memory.region[1]):
                return memory.writers[-1]
            if memory.is_filled and self.condition(memory.writers[-1]) is Condition.FINITE:
                return memory.writers[-1]
        check = self.probe.check(tensor)
        if memory and memory.allocation:
            operation = memory.allocation._replace(name=UNWRITTEN)
            return self._add(TracedValue(operation, memory.writers, check, tensor.dtype))
        name = PART if memory and memory.is_filled else INPUT
        source = weakref.ref(tensor if (base := torch_internals.base_of(tensor)) is None else base)
        parents = memory.writers if memory else ()
        place = self._add(
            TracedValue(
                reader._replace(name=name), parents, check, tensor.dtype, source, reader.name
            )
        )
        if not memory and _fills(tensor, owner):
            self._remember(tensor, owner, None, place)
        return place

    def _add(self, value: TracedValue) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def _remember(self, tensor: Tensor, owner: Any, earlier: _Memory | None, place: int) -> None:
        reference, region = weakref.ref(owner), _region_of(tensor)
        if (is_filled := _fills(tensor, owner)) or not earlier:
            self._memories[id(owner)] = _Memory(reference, (place,), region, is_filled)
            return
        doubtful = (w for w in earlier.writers if self.condition(w) is not Condition.FINITE)
        writers = (*doubtful, place)
        self._memories[id(owner)] = _Memory(reference, writers, region, False, earlier.allocation)

    def _memory_of(self, tensor: Tensor) -> tuple[Any, _Memory | None]:
        """Views share it. An address would not do, since the allocator uses each again."""
        owner = tensor.untyped_storage() if tensor.layout is torch.strided else tensor
        memory = self._memories.get(id(owner))
        return owner, memory if memory and memory.owner() is owner else None


@functools.cache
def _describe(func: Any) -> _Operator:
    name = func.__name__.partition(".")[0].strip("_")
    is_view = getattr(func, "is_view", False) or name in ("unsafe_view", "unsafe_split")
    is_view |= torch.Tag.inplace_view in getattr(func, "tags", ())
    is_new = name.endswith("_like") or name.startswith("new_")
    ignores_first = is_new or name in _IGNORING_THE_FIRST
    return _Operator(name, is_view, written_arguments(func), ignores_first)


def _tensors_in(arguments: Any) -> list[Tensor]:
    tensors = [leaf for leaf in pytree.leaves(arguments) if isinstance(leaf, Tensor)]
    return [tensor for tensor in tensors if tensor.dtype in MEASURABLE and not tensor.is_meta]


def _region_of(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr() if tensor.layout is torch.strided else 0, tensor.numel()


def _fills(tensor: Tensor, owner: Any) -> bool:
    return owner is tensor or tensor.nbytes >= owner.nbytes()

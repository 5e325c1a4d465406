"""`trace_nonfinite`.

A kernel that is not a torch operator is noticed only when its result is first read, so the finding
names the line that allocated that result.
"""

import contextlib
import itertools
import linecache
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from pymonitor.backends.probe import Condition
from pymonitor.diagnosis.finding import found
from pymonitor.errors import raise_if_programs
from pymonitor.formats.facts import FOR_A_RUN
from pymonitor.messages import say
from pymonitor.model.naming import Model, clean_name, named_modules, unwrapped
from pymonitor.records import Finding
from pymonitor.tracing import wording
from pymonitor.tracing.graph import INPUT, Graph
from pymonitor.tracing.provenance import Cause, find_cause
from pymonitor.tracing.sites import Site, SourceLine
from pymonitor.user_code import name_of


def trace_nonfinite(model: nn.Module | None = None) -> "_Trace":
    """A context manager that finds where a NaN or infinity in the loss or a gradient was made.

    Run the forward and the backward pass inside it. Afterwards its `finding` is `None`, or a
    `nonfinite` finding with `op`, `file`, `line`, `module` and `phase` in its evidence.

    Args:
        model: Gives the modules and parameters their names.
    """
    if not (model is None or isinstance(model, nn.Module)):
        raise TypeError(f"model must be a torch.nn.Module or None, not {type(model).__name__}")
    return _Trace(Tracer([] if model is None else [model]))


class _Trace:
    def __init__(self, tracer: "Tracer") -> None:
        self.finding: Finding | None = None
        self._tracer = tracer

    def __enter__(self) -> "_Trace":
        self.finding = None
        self._tracer.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._tracer.stop()
        self.finding = self._tracer.conclude()
        if self.finding:
            for key in FOR_A_RUN:
                self.finding.evidence.pop(key, None)
        self._tracer.forget()


class Tracer:
    def __init__(self, models: Collection[Model]) -> None:
        self._models, self._graph = models, Graph()
        self._entered = contextlib.ExitStack()
        self._has_concluded = self._has_reported_failure = False

    def start(self) -> None:
        if self._has_concluded:
            self.forget()
        # A compiled graph would hide its operations.
        self._entered.enter_context(torch.compiler.set_stance("force_eager"))
        self._graph.__enter__()  # type: ignore[no-untyped-call]
        self._entered.callback(self._graph.remove)
        self.pause(False)

    def stop(self) -> None:
        self.pause(True)
        self._entered.close()

    def pause(self, is_paused: bool) -> None:
        self._graph.is_paused = is_paused

    def forget(self) -> None:
        self._graph.clear()
        self._has_concluded = False

    def conclude(self) -> Finding | None:
        """About the losses and gradients since the last call. It waits for the device."""
        graph, self._has_concluded = self._graph, True
        try:
            graph.probe.read()
            if graph.failure:
                raise graph.failure
            cause = find_cause(graph)
            return cause and self._describe(cause)
        except Exception as error:
            raise_if_programs(error)
            if not self._has_reported_failure:
                say(f"pymonitor could not trace this step ({error!r}), so it found nothing.")
            self._has_reported_failure = True
            return None
        finally:
            graph.losses, graph.gradients, graph.failure = [], {}, None

    def _describe(self, cause: Cause) -> Finding:
        operation = wording.blamed(cause)
        is_input = cause.value.operation.name == INPUT
        phase = "input" if is_input else "backward" if cause.value.operation.node else "forward"
        what = "NaN" if cause.condition is Condition.NAN else "an infinity"
        where = self._where(operation.site)
        evidence: dict[str, Any] = {}
        if is_input:
            evidence["tensor"] = name = self._name_of(
                source() if (source := cause.value.source) else None
            )
            sentences = [f"{name or 'An input'} already held {what} when it was first used{where}."]
        else:
            maker = "The backward pass of" if phase == "backward" else "The operation"
            sentences = [f"{maker} {operation.name} made {what}{where}.", wording.explain(cause)]
        if cause.mask and cause.mask.operation.name != INPUT:
            sentences.append(f"The infinity was put there{self._where(cause.mask.operation.site)}.")
        if cause.parameter is not None:
            sentences.append(
                f"It reached the gradient of {self._name_of(cause.parameter) or 'a parameter'}."
            )
        if wording.is_overflow(cause):
            evidence["dtype"] = str(cause.value.dtype).removeprefix("torch.")
        if operation.site.is_deep_in_library:
            evidence["in_library"] = True
        line = operation.site.line or operation.site.library_line
        return found(
            "nonfinite",
            "warning",
            0,
            " ".join(sentences),
            op=cause.value.reader if is_input else operation.name,
            file=line and name_of(line.file),
            line=line and line.number,
            module=self._module_name(operation.site.module),
            phase=phase,
            **evidence,
        )

    def _where(self, site: Site) -> str:
        words = f" at {_quoted(site.line)}" if site.line else ""
        if site.library_line:
            words += f"{', inside' if words else ' at'} {_quoted(site.library_line)}"
        if site.module is not None:
            name, kind = self._module_name(site.module), type(site.module).__name__
            words += f", in the module {name} ({kind})" if name else f", in {kind}"
        return words

    def _module_name(self, module: nn.Module | None) -> str | None:
        named = (pair for model in self._models for pair in named_modules(model))
        return next((name for name, other in named if other is module), None)

    def _name_of(self, tensor: Tensor | None) -> str | None:
        for model in map(unwrapped, self._models):
            buffers = model.named_buffers() if isinstance(model, nn.Module) else ()
            for name, other in itertools.chain(model.named_parameters(), buffers):
                if other is tensor:
                    return clean_name(name)
                if tensor is not None and other.is_leaf and other.grad is tensor:
                    return f"{clean_name(name)}.grad"
        return None


def _quoted(line: SourceLine) -> str:
    source = linecache.getline(line.file, line.number).strip()[:120]
    return f"{name_of(line.file)}:{line.number}" + (f" (`{source}`)" if source else "")

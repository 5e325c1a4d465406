"""`--trace`: one trace from the first optimizer on, since nothing marks where a step begins."""

import contextlib
import threading
from collections.abc import Collection, Iterator

from pymonitor.model.naming import Model, ModelReference
from pymonitor.model.search import refer_weakly
from pymonitor.tracing.trace import Tracer


class _LiveModels(Collection[Model]):
    def __init__(self) -> None:
        self.references: list[ModelReference] = []

    def __iter__(self) -> Iterator[Model]:
        return (model for reference in self.references if (model := reference()) is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, item: object) -> bool:
        return any(model is item for model in self)


class Tracing:
    def __init__(self) -> None:
        self._models = _LiveModels()
        self.tracer = Tracer(self._models)
        self._thread = threading.get_ident()  # a trace sees only the thread that starts it
        self._stepped: set[int] = set()
        self.tracer.start()

    def add(self, model: Model) -> None:
        """It names the model's modules and parameters for as long as the program keeps it."""
        self._models.references.append(refer_weakly(model))

    @property
    def is_this_threads(self) -> bool:
        return threading.get_ident() == self._thread

    @contextlib.contextmanager
    def stopped(self, forgets: bool) -> Iterator[None]:
        """A loader is no part of the trace, and its forked workers must not inherit one."""
        self.tracer.stop()
        if forgets:
            self.tracer.forget()
        try:
            yield
        finally:
            self.tracer.start()

    def after_step(self, optimizer: object, optimizers: int) -> None:
        """One optimizer's loss may rest on values that were made before another's step."""
        if id(optimizer) in self._stepped or len(self._stepped) + 1 >= optimizers:
            self._stepped.clear()
            self.tracer.forget()
        else:
            self._stepped.add(id(optimizer))

"""`--trace`: one trace from the first optimizer on, since nothing marks where a step begins."""

import contextlib
import threading
import weakref
from collections.abc import Iterator

from pymonitor.model.naming import Model
from pymonitor.records import Finding
from pymonitor.tracing.trace import Tracer


class Tracing:
    def __init__(self) -> None:
        self.models: weakref.WeakSet[Model] = weakref.WeakSet()
        self.tracer = Tracer(self.models)
        self._thread = threading.get_ident()  # a trace sees only the thread that starts it
        self._stepped: set[int] = set()
        self.tracer.start()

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

    def conclude_alone(self) -> Finding | None:
        """For a backward pass that no recorded step will follow."""
        self.tracer.pause(True)
        finding = self.tracer.conclude()
        self.tracer.forget()
        self.tracer.pause(False)
        return finding

    def after_step(self, optimizer: object, optimizers: int) -> None:
        """One optimizer's loss may rest on values that were made before another's step."""
        if id(optimizer) in self._stepped or len(self._stepped) + 1 >= optimizers:
            self._stepped.clear()
            self.tracer.forget()
        else:
            self._stepped.add(id(optimizer))

"""The losses of an engine's coming step."""

import weakref
from typing import Any

from pymonitor.backends.scalars import Scalar
from pymonitor.capture.losses import Stamp
from pymonitor.compat import deepspeed
from pymonitor.run.engines.parameters import EngineParameters
from pymonitor.run.pending import PendingStep


class PendingEngineStep(PendingStep):
    """The engine says which backward passes are its own, since ZeRO leaves no `grad` to show it.

    Attributes:
        given_loss: That of the coming pass before it was scaled, which may overflow float16.
        has_pass: Whether the engine has a part in that pass.
    """

    parameters: EngineParameters

    def __init__(self, engine: Any) -> None:
        self.engine, self._raw = deepspeed.Engine.of(engine), weakref.proxy(engine)
        self.given_loss: Scalar | None = None
        self.has_pass = False
        super().__init__(EngineParameters(self.engine))

    @property
    def is_fed_indirectly(self) -> bool:
        return False

    def end_step(self) -> None:
        self.has_pass, self.parameters.shares = False, None
        super().end_step()

    def before_backward(self) -> list[Stamp]:
        # The engine ends its own pass only after autograd has returned.
        self.has_pass &= self.given_loss is not None
        return [] if self.engine.is_partitioned else super().before_backward()

    def was_reached(self, before: list[Stamp]) -> bool:
        super().was_reached(before)  # with no ZeRO, this shows whether they are cleared later
        return self.has_pass

    def add(self, loss: Scalar | None) -> None:
        given, self.given_loss, self.has_pass = self.given_loss, None, False
        if given is None and loss is not None:  # the program has called `backward` itself
            given = loss * deepspeed.loss_share(self._raw)
        super().add(given)

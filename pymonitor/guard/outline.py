"""What a copy of the wrapper keeps of the model, which itself may not be fit to pickle."""

from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class Outline:
    params: list[tuple[str, Tensor]]
    layers: list[tuple[str, nn.Module]]

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        return self.params

    def named_modules(self) -> list[tuple[str, nn.Module]]:
        return self.layers

"""The private attributes of torch that only tracing uses. Its tests fail if one changes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

running_node: Callable[[], Any] = torch._C._current_autograd_node
MODULE_CALL = nn.Module._call_impl.__code__
# Where `backward` makes the gradient of the loss, with `ones_like`.
SEEDING_OF_BACKWARD = torch.autograd._make_grads.__code__


class RemovableDispatchMode(TorchDispatchMode):
    """It sees every operator below autograd and autocast, in the backward pass too."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # whoever enters it turns the compiler off

    def remove(self) -> None:
        """Like `__exit__`, but wherever it is among the modes that have been entered since."""
        modes = _python_dispatch._get_current_dispatch_mode_stack()
        later = modes[modes.index(self) + 1 :] if self in modes else None
        if later is not None:
            for mode in reversed(later):
                _python_dispatch._pop_mode(getattr(mode, "_mode_key", None))
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
            for mode in later:
                _python_dispatch._push_mode(mode)


def written_arguments(operator: Any) -> list[tuple[int, str]]:
    arguments = enumerate(operator._schema.arguments if hasattr(operator, "_schema") else ())
    return [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]


def latest_node_number() -> int:
    """Inside an operator, that of the node which autograd has just made for it, if it made one."""
    return torch._C._autograd._get_sequence_nr() - 1


def number_of(node: Any) -> int:
    return node._sequence_nr()  # type: ignore[no-any-return]

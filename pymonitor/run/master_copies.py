"""What can be said of an optimizer that steps copies of the weights, whether whole or flat.

Note [Master copies]
No backward pass writes to such an optimizer's gradients: the program fills them, as apex and
Megatron do. The norms are true of what the optimizer is given, unless each rank has only a share.
But the program has a loss scale and skips steps in ways that we do not see, so the loss is recorded
only where neither can have changed it.
"""

from collections import Counter
from typing import Any

# Between a scaled loss and the root, as for a cast or for accumulation.
_KEEP_THE_SCALE = ("DivBackward", "ToCopyBackward")


class MasterCopies:
    def __init__(self) -> None:
        self._may_be_scaled = False
        self._passes: Counter[int] = Counter()  # how many steps have had so many

    def note_backward(self, root: object, has_seed: bool) -> None:
        node: Any = getattr(root, "grad_fn", None)
        while node is not None and node.name().startswith(_KEEP_THE_SCALE):
            node = node.next_functions[0][0]
        # The factor may be on a device, so it is not read.
        is_product = node is not None and node.name().startswith("MulBackward")
        has_factor = is_product and sum(each is not None for each, _ in node.next_functions) == 1
        self._may_be_scaled |= has_seed or has_factor

    def doubt_about_loss(self, passes: int, has_scaler: bool) -> str | None:
        """Call it once a step, with the number of its backward passes."""
        may_be_scaled, self._may_be_scaled = self._may_be_scaled, False
        usual = max(self._passes, key=self._passes.__getitem__, default=None)
        self._passes[passes] += 1
        if may_be_scaled and not has_scaler:  # the scale of torch's own is known
            return "that may have been multiplied by a loss scale"
        if passes > (usual or 1):
            return "that may include those of steps which the program has skipped"
        return None

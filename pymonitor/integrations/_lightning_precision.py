"""Makes Lightning's precision plugin unscale and clip for a wrapper as for a bare optimizer."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from pymonitor import MonitoredOptimizer
from pymonitor.capture.proxies import Replacements
from pymonitor.compat import lightning


class PrecisionPatch:
    """Takes over two methods of one plugin until they are undone.

    Attributes:
        is_step_abandoned: Whether the hooks now running are followed by no step. Under a scaler,
            that is what Lightning does when `training_step` returns `None`.
    """

    def __init__(self, plugin: Any, replacements: Replacements) -> None:
        self._plugin = plugin
        self._stepping: Optimizer | None = None  # from the end of its closure
        self._deferred_clip_values: dict[Optimizer, float] = {}
        self.is_step_abandoned = False
        # Both gradient_clip_val and the module's own clip_gradients() arrive here.
        replacements.set(plugin, "clip_gradients", self._clip_gradients)
        if getattr(plugin, "scaler", None):
            replacements.set(plugin, "optimizer_step", self._optimizer_step)

    def _optimizer_step(
        self, optimizer: Optimizer, model: Any, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        """Unscales for a wrapper in the plugin's place, so that clipping by value can follow."""

        def closure_then_unscale() -> Any:
            result = closure()
            self.is_step_abandoned = result is None and model.automatic_optimization
            if isinstance(optimizer, MonitoredOptimizer) and not self.is_step_abandoned:
                self._stepping = optimizer
                # Hooks written for a fused optimizer expect scaled values, and may unscale them.
                if not lightning.leaves_unscaling_to(optimizer._inner):
                    self._unscale(optimizer)
                self._clip_gradients(
                    optimizer, self._deferred_clip_values.pop(optimizer, 0), "value"
                )
            return result

        overrides = vars(optimizer) if isinstance(optimizer, MonitoredOptimizer) else {}
        overrides["_step_supports_amp_scaling"] = True
        try:
            return type(self._plugin).optimizer_step(
                self._plugin, optimizer, model=model, closure=closure_then_unscale, **kwargs
            )
        finally:
            self._stepping, self.is_step_abandoned = None, False
            del overrides["_step_supports_amp_scaling"]

    def _clip_gradients(
        self, optimizer: Optimizer, clip_val: float = 0, gradient_clip_algorithm: str = "norm"
    ) -> None:
        plugin = self._plugin
        if clip_val <= 0 or self.is_step_abandoned:
            return
        if not isinstance(optimizer, MonitoredOptimizer):
            type(plugin).clip_gradients(plugin, optimizer, clip_val, gradient_clip_algorithm)
            return
        if gradient_clip_algorithm == "norm":
            optimizer._guard.pending.limit_norm(clip_val)
            return
        # Clamping spreads no NaN, so it may come before the guard, but it needs the true values.
        if getattr(plugin, "scaler", None):
            optimizer = lightning.without_proxy(optimizer)
            if optimizer is not self._stepping:
                # Manual optimization. If another optimizer stepped first, the scaler would forget
                # that this one is unscaled.
                self._deferred_clip_values[optimizer] = clip_val
                return
            self._unscale(optimizer)
        plugin.clip_grad_by_value(optimizer, clip_val)

    def _unscale(self, optimizer: Optimizer) -> None:
        try:
            self._plugin.scaler.unscale_(optimizer)
        except RuntimeError as error:
            # The module may have done it, and a scaler has no public way to ask.
            if "already been called" not in str(error):
                raise

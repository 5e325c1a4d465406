"""Lightning is published under two names. What is taken from either works with both."""

import importlib
import importlib.util
from typing import Any

_NAME = "lightning.pytorch" if importlib.util.find_spec("lightning") else "pytorch_lightning"


def _from(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"{_NAME}.{module}"), name)


Callback = _from("callbacks", "Callback")
is_param_in_hook_signature = _from("utilities.signature_utils", "is_param_in_hook_signature")
optimizer_handles_unscaling = _from("plugins.precision.amp", "_optimizer_handles_unscaling")


def is_combined_loaders_module(name: str) -> bool:
    return name.endswith(".utilities.combined_loader")


def without_proxy(optimizer: Any) -> Any:
    """`self.optimizers()` gives a `LightningOptimizer`, which passes for what it holds."""
    return vars(optimizer).get("_optimizer", optimizer)

"""What we know of Lightning's insides. It is published under two names, and this serves both."""

import contextlib
import importlib
import sys
from collections.abc import Sized
from types import FrameType
from typing import Any

_TRAINERS = ("lightning.pytorch", "pytorch_lightning")
_PACKAGES = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
# Given several devices, it runs the script again for each further rank, with these commands.
LAUNCHERS = [f"{package}.strategies.launchers.subprocess_script" for package in _PACKAGES]
COMMAND_MAKERS = ("_basic_subprocess_cmd", "_hydra_subprocess_cmd")
EVALUATION_LOOPS = [f"{package}.loops.evaluation_loop" for package in _TRAINERS]


def evaluation_metrics(trainer: Any) -> dict[str, Any]:
    """Those that it has already worked out. The public property would have the ranks meet."""
    return {} if trainer.sanity_checking else dict(trainer._logger_connector._callback_metrics)


def callback_classes() -> list[type]:
    """Each package's trainer knows a callback by its own base class."""
    return [importlib.import_module(f"{name}.callbacks").Callback for name in _packages_in_use()]


def is_asking_about_scaling(frame: FrameType | None) -> bool:
    """Whether this is where it looks for an optimizer that unscales, perhaps through its proxy."""
    while frame and frame.f_code.co_name == "__getattr__":
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "_optimizer_handles_unscaling"


def leaves_unscaling_to(optimizer: object) -> bool:
    return bool(_imported("plugins.precision.amp")._optimizer_handles_unscaling(optimizer))


def without_proxy(optimizer: Any) -> Any:
    """`self.optimizers()` gives a `LightningOptimizer`, which passes for what it holds."""
    return vars(optimizer).get("_optimizer", optimizer)


def lead_of(consumer: Any, dataset: object) -> int:
    """How many batches it fetches before it needs them, to know which is the last."""
    is_fetcher = type(consumer).__name__ == "_PrefetchDataFetcher"
    return int(consumer.prefetch_batches) if is_fetcher and not isinstance(dataset, Sized) else 0


def is_loop_iterating(frame: FrameType) -> bool:
    """Whether this is where its loop begins a pass, as against a callback of the program's."""
    return str(frame.f_globals.get("__name__")).endswith(".utilities.combined_loader")


def fetches_for_itself(module: Any) -> bool:
    has_parameter = _imported("utilities.signature_utils").is_param_in_hook_signature
    return bool(has_parameter(module.training_step, "dataloader_iter", explicit=True))


def training_loaders(trainer: Any) -> Any:
    """Its `CombinedLoader`, or `None` before the data is set up."""
    return trainer.fit_loop._combined_loader


def _imported(module: str) -> Any:
    return importlib.import_module(f"{_packages_in_use()[0]}.{module}")


def _packages_in_use() -> list[str]:
    """Those that the program has imported, or else all that it could import later."""
    for name in () if any(map(sys.modules.get, _TRAINERS)) else _TRAINERS:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    if names := [name for name in _TRAINERS if sys.modules.get(name)]:
        return names
    raise ModuleNotFoundError("this needs lightning or pytorch_lightning", name="lightning")

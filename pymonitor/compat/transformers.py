"""What we know of the conventions of Transformers, and of PEFT and TRL, which build on it."""

import math
from collections.abc import Mapping
from typing import Any


def takes_next_token_labels(module: Any) -> bool:
    """Whether its `labels` lie beside its `input_ids`, and it shifts them itself.

    PEFT calls the model's `forward` directly, so only its own wrapper's call can be seen.
    """
    if type(module).__module__.startswith("peft.peft_model"):
        return any(map(_is_decoder, module.modules()))
    return _is_decoder(module)


def _is_decoder(module: object) -> bool:
    is_theirs = type(module).__module__.startswith(("transformers.", "transformers_modules."))
    if not is_theirs or vars(module).get("generation_config") is None:
        return False
    return not getattr(vars(module).get("config"), "is_encoder_decoder", False)


def logged_scalars(logs: Mapping[str, Any]) -> Mapping[str, Any]:
    """TRL logs a reward of NaN as `None`."""
    return {**logs, "reward": math.nan} if logs.get("reward", 0) is None else logs

"""What the user chooses about the guard."""

import math
import numbers
from dataclasses import dataclass
from typing import Literal, get_args

OnSpike = Literal["clip", "skip", "log"]
OnDivergence = Literal["log", "raise", "rewind"]
# MonitoredOptimizer, `pymonitor run` or `watch`. Advice names only what that one can set.
WayIn = Literal["wrapper", "command", "block"]


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What to do about bad steps.

    Attributes:
        max_norm: A fixed ceiling on the gradient norm, as in `clip_grad_norm_`, or `"auto"` for
            an everyday ceiling that follows the run. Either applies whatever `on_spike` says.
        on_nonfinite: `"skip"`, or `"raise"` to skip and then raise `TrainingDiverged`.
        on_spike: `"clip"` limits a step that would do damage, `"skip"` skips every spike, and
            `"log"` lets them all through.
        max_consecutive_skips: After this many skips in a row `step` raises `TrainingDiverged`.
            `None` means never.
        on_divergence: What happens when the weights have gone bad: `"log"` gives a finding,
            `"raise"` raises `TrainingDiverged`, and `"rewind"` goes back to good weights.
    """

    max_norm: float | Literal["auto"] | None = None
    on_nonfinite: Literal["skip", "raise"] = "skip"
    on_spike: OnSpike = "clip"
    max_consecutive_skips: int | None = 100
    on_divergence: OnDivergence = "log"

    def __post_init__(self) -> None:
        if self.max_norm != "auto":
            expected = 'a positive, finite number, "auto"'
            _check_positive("max_norm", self.max_norm, numbers.Real, expected)
        _check_choice("on_nonfinite", self.on_nonfinite, ("skip", "raise"))
        _check_choice("on_spike", self.on_spike, get_args(OnSpike))
        _check_choice("on_divergence", self.on_divergence, get_args(OnDivergence))
        _check_positive(
            "max_consecutive_skips",
            self.max_consecutive_skips,
            numbers.Integral,
            "a positive integer",
        )


def how_to_set(name: str, value: str | float, way_in: WayIn) -> str:
    """What the user would type to give a policy's field that value."""
    text = value if isinstance(value, str) else f"{value:g}"
    if way_in == "command":
        return f"`--guard {as_flag(name)} {text}`"
    policy = f'Policy({name}="{text}")' if isinstance(value, str) else f"Policy({name}={text})"
    return policy if way_in == "wrapper" else f"MonitoredOptimizer(optimizer, policy={policy})"


def how_to_turn_on(switch: Literal["guard", "trace"], way_in: WayIn) -> str:
    return f"watch({switch}=True)" if way_in == "block" else as_flag(switch)


def as_flag(name: str) -> str:
    """The option of `pymonitor run` for a policy's field."""
    return f"--{name.replace('_', '-')}"


def _check_positive(name: str, value: float | None, kind: type, expected: str) -> None:
    if value is None:
        return
    message = f"{name} must be {expected}, or None for no limit, not {value!r}"
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(message)
    if not 0 < value < math.inf:
        raise ValueError(message)


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")

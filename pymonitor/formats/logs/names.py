"""Tells from its name what a column is."""

import functools
import re
from dataclasses import dataclass

ROLES = ("loss", "grad_norm", "step", "epoch")
# A number such as "12" in "12/500", which console output gives with no name.
PROGRESS = "progress"
# Some trainers log evaluation under the same names, and say so in one of these fields.
MODES = {"mode", "split", "phase", "stage"}

_HELD_OUT = {"val", "valid", "validation", "eval", "evaluation", "test", "dev", "tel"}
_LOSS = {"loss", "losses", "trl", "nll", "cost", "ce", "xent", "trainloss", "objective"}
_NOT_A_LOSS = {
    *("scale", "scaler", "scaling", "weight", "coef", "coeff", "min", "max", "best", "std", "var"),
    *("time", "fn", "type", "freq", "interval", "threshold", "norm", "count"),
}
_MAIN = {"train", "training", "trl", "total", "lm", "step", "batch", "iter", "pymonitor"}
_SUMMARY = {"avg", "average", "mean", "smooth", "smoothed", "ema", "running", "epoch"}
_GRADIENT = {"grad", "grads", "gradient", "gradients", "g"}
_NOT_A_GRADIENT_NORM = {"min", "max", "clip", "param", "params", "weight", "weights", "update"}
_STEPS = (
    *(("global", "step"), ("num", "updates"), ("step",), ("iter",), ("iteration",), ("steps",)),
    *(("iters",), ("iterations",), ("iter", "num"), ("updates",), ("batch", "idx"), ("it",)),
    *(("s",), ("batch",), ("update",), (PROGRESS,)),
)


@dataclass(frozen=True)
class Keys:
    """The user's own choice of columns."""

    loss: str | None = None
    grad_norm: str | None = None
    step: str | None = None
    pattern: re.Pattern[str] | None = None

    def given(self, role: str) -> str | None:
        return getattr(self, role, None)

    def rank(self, role: str, name: str) -> int | None:
        """How well the column suits the role, higher being better. `None` if not at all."""
        if (given := self.given(role)) is not None:
            return int(name == given) if words_in(name) == words_in(given) else None
        return _rank(role, name)

    def wants(self, name: str) -> bool:
        return any(self.rank(role, name) is not None for role in ROLES)


@functools.lru_cache(maxsize=4096)
def words_in(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name).lower()))


def is_held_out(name: str) -> bool:
    return not _HELD_OUT.isdisjoint(words_in(name))


def _rank(role: str, name: str) -> int | None:
    # W&B's exports put the run's name before the column's.
    ordered = words_in(name.rpartition(" - ")[2])
    words = set(ordered)
    if role == "loss":
        if ordered == ("value",):  # TensorBoard's export
            return -20
        is_loss = any(word in _LOSS or re.fullmatch(r"\w*loss\d?", word) for word in words)
        if not is_loss or words & (_HELD_OUT | _NOT_A_LOSS):
            return None
        return 2 * ("loss" in words) - 5 * len(words & _SUMMARY) - len(words - _MAIN - {"loss"})
    if role == "grad_norm":
        is_named = words & {"gnorm", "gradnorm", "gn"} or ("norm" in words and words & _GRADIENT)
        if words & (_HELD_OUT | _NOT_A_GRADIENT_NORM) or not (
            is_named or ordered[-1:] == ("norm",)
        ):
            return None
        return 10 * bool(is_named) + bool(words & {"total", "global"}) * 3 - len(words)
    if role == "epoch":
        is_epoch = ordered[-1:] in (("epoch",), ("ep",)) and len(ordered) < 3
        return -len(words) if is_epoch and _rank("loss", name) is None else None
    if words & {*_HELD_OUT, *_LOSS, "max", "total", "per", "time", "ms", "norm", "acc", "warmup"}:
        return None
    for place, ending in enumerate(_STEPS):
        extra = len(ordered) - len(ending)
        if ordered[-len(ending) :] == ending and extra <= (len(ending[0]) > 2):
            return -2 * place - extra
    return None

"""Tells from its name what a column is."""

import functools
import re
from dataclasses import dataclass

ROLES = ("loss", "grad_norm", "step", "epoch", "reward")
TOTAL_LOSS = 2  # the rank of a name such as "loss" or "train/total_loss"
# A number such as "12" in "12/500", which console output gives with no name.
PROGRESS = "progress"
# The "500" in "12/500" or in "step 12/500".
OUT_OF = "the length of the count"
# A whole number with no name at the start of a line. It may as well be a rank.
FIRST_NUMBER = "first number"
# The step of a format that gives each value its own. It outranks a column that looks like one.
GLOBAL_STEP = "global step"
# The counter of a progress bar. Some bars show the latest loss, and some the epoch's mean so far.
BAR, MEAN_BAR, MEAN_BAR_TOTAL = "progress bar", "the bar of a mean", "the length of that bar"
# The names above that stand for no word in the log.
NAMELESS = (PROGRESS, OUT_OF, FIRST_NUMBER, BAR, MEAN_BAR, MEAN_BAR_TOTAL)
# Some trainers log evaluation under the same names, and say so in one of these fields.
MODES = {"mode", "split", "phase", "stage"}
# Beside a field named "value", one of these says what it is the value of.
METRIC_NAMES = ("key", "metric", "metric_name", "tag", "name", "variable")
# The loss that `pymonitor run` takes from a program's validation.
FOUND_HELD_OUT = "held_out_loss"

_HELD_OUT = {
    *("val", "valid", "validation", "eval", "evaluation", "test", "dev", "tel"),
    *("validate", "validating", "evaluating", "testing"),
    *("vloss", "valloss", "validloss", "testloss"),
}
_SPLITS = {*_HELD_OUT, "train", "training", "metrics", "pymonitor"}
_LOSS = {"loss", "losses", "trl", "nll", "cost", "ce", "xent", "trainloss", "objective"}
_NOT_A_LOSS = {
    *("scale", "scaler", "scaling", "weight", "coef", "coeff", "min", "max", "best", "std", "var"),
    *("time", "fn", "type", "freq", "interval", "threshold", "norm", "count"),
    *("eps", "lambda", "factor", "rate"),
}
_LOSS_WORD = re.compile(r"\w*loss(\d+|[dg])?")
# BasicSR and pix2pix name their losses without the word.
_LOSS_TERM = re.compile(r"(^|[\s/])(l_[a-z]\w*|g_(l1|l2|vgg|gan_feat)|(cycle|idt)_[ab])$", re.I)
_ADVERSARIAL = re.compile(r"(^|[\s/])(l_[dg]_|[dg]_|err)(gan|adv|real|fake|[abdg])$", re.I)
_SCORE = re.compile(r"acc\d?|accuracy|m?ap\d*|f1|m?iou|dice|bleu|precision|recall|top\d")
_MAY_RISE = {
    *("g", "d", "gan", "adv", "gen", "generator", "dis", "disc", "discriminator", "errg", "errd"),
    *("lossg", "lossd", "kl", "kld", "reg", "aux", "vq", "commit", "commitment", "entropy"),
    *("value", "v", "vf", "q", "critic", "actor", "policy", "pg", "alpha"),
}
_REWARD = {"reward", "rewards", "rew", "ret", "return", "returns"}
# What is logged about a reward or a reward model, and does not rise when a policy improves.
_NOT_A_REWARD = {
    *("std", "var", "min", "max", "best", "loss", "len", "length", "scale", "scaling", "weight"),
    *("coef", "clip", "threshold", "penalty", "kl", "zero", "code", "time", "count", "error"),
    *("chosen", "rejected", "margins", "margin", "accuracies", "accuracy", "non"),
}
_FITS = {"fold", "trial", "seed", "run", "experiment"}
_RUN = re.compile(r"^.+(?= - )|(?<![a-z])(run|seed|fold|trial|exp|version)[ _=-]?\d+", re.I)
_MAIN = {"train", "training", "trl", "total", "lm", "step", "batch", "iter", "pymonitor"}
_SUMMARY = {"avg", "average", "mean", "smooth", "smoothed", "ema", "running", "epoch"}
_OF_A_STEP = {"step", "batch", "iter"}
_GRADIENT = {"grad", "grads", "gradient", "gradients", "g"}
_NOT_A_GRADIENT_NORM = {"min", "max", "clip", "param", "params", "weight", "weights", "update"}
_RATE = re.compile(r"\b(lr\d*|learning ?rates?)\b")
_NOT_A_RATE = {
    *("min", "max", "base", "init", "initial", "peak", "final", "end", "warmup", "decay", "weight"),
    *("momentum", "scale", "mult", "factor", "gamma", "steps", "size", "loss", "ratio"),
}
_OF_ONE_PARAMETER = re.compile(r"(grad_([\d.]+_)?norm|weight_norm|update_ratio)/")
# Clocks and counts of what has been done, which only ever go up.
_NOT_A_METRIC = {
    *("timestamp", "date", "datetime", "wall", "walltime", "runtime", "elapsed", "eta", "unnamed"),
    *("index", "id", "pid", "rank", "epochs", "consumed", "seen", "flos"),
}
# The last words of a sentence before its number, as in "val_loss improved from 0.5 to 0.4".
_OF_A_SENTENCE = {"from", "to", "by", "reached", "best"}
# A policy's steps in its environment. A bare "timestep" may be a diffusion model's random one.
_TIMESTEPS = ({"total", "timesteps"}, {"num", "timesteps"})
_STEPS = (
    *(("global", "step"), ("num", "updates"), ("step",), ("iter",), ("iteration",), ("steps",)),
    *(("iters",), ("iterations",), ("iter", "num"), ("updates",), ("batch", "idx"), ("it",)),
    *(("s",), ("batch",), ("update",), (PROGRESS,), tuple(BAR.split())),
    tuple(FIRST_NUMBER.split()),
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

    def fills(self, name: str, *roles: str) -> bool:
        """Whether the column may have one of these roles."""
        return any(self.rank(role, name) is not None for role in roles)

    def wants(self, name: str) -> bool:
        return self.fills(name, *ROLES)


@functools.lru_cache(maxsize=4096)
def words_in(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name).lower()))


def is_held_out(name: str) -> bool:
    return not _HELD_OUT.isdisjoint(words_in(name)) or name.startswith(FOUND_HELD_OUT)


@functools.lru_cache(maxsize=4096)
def is_any_loss(name: str) -> bool:
    """Whether it is a loss, of training or held out."""
    words = set(_words_after_run(name))
    return _says_loss(words) and not words & _NOT_A_LOSS


@functools.lru_cache(maxsize=4096)
def is_held_out_loss(name: str) -> bool:
    return is_held_out(name) and (is_any_loss(name) or name == "tel")  # llm.c's name


@functools.lru_cache(maxsize=4096)
def is_evaluation(name: str) -> bool:
    """Whether it says more of the model than the training loss can."""
    return is_held_out_loss(name) or is_reward(name) or (is_held_out(name) and is_score(name))


def is_score(name: str) -> bool:
    """A metric such as accuracy, for which zero is the worst."""
    words = _words_after_run(name)
    return any(map(_SCORE.fullmatch, words)) and _NOT_A_LOSS.isdisjoint(words)


@functools.lru_cache(maxsize=4096)
def is_reward(name: str) -> bool:
    """What a policy earns, as in "rollout/ep_rew_mean" or "charts/episodic_return"."""
    words = _words_after_run(name)
    return not _REWARD.isdisjoint(words) and _NOT_A_REWARD.isdisjoint(words)


@functools.lru_cache(maxsize=64)
def main_reward(names: tuple[str, ...]) -> str | None:
    """The training reward as a whole, rather than one of its terms."""
    rewards = (name for name in names if is_reward(name) and not is_held_out(name))
    return max(rewards, key=lambda name: _rank("reward", name) or 0, default=None)


def is_step(name: str) -> bool:
    return _rank("step", name) is not None


@functools.lru_cache(maxsize=4096)
def is_any_step(name: str) -> bool:
    """Whether it is a step, of training or on an evaluation's line."""
    return is_step(" ".join(word for word in words_in(name) if word not in _HELD_OUT))


def names_the_gradient(name: str) -> bool:
    """As "grad_norm" and "total_norm" do. A bare "norm" may be a layer of a printed model."""
    return (_rank("grad_norm", name) or 0) > 0


@functools.lru_cache(maxsize=4096)
def is_fit_label(name: str) -> bool:
    """A column that says which of several fits a row belongs to."""
    words = [word for word in words_in(name) if word not in ("id", "name", "idx", "number")]
    return bool(words) and words[-1] in _FITS and (len(words) == 1 or words[-1] == "fold")


@functools.lru_cache(maxsize=4096)
def is_learning_rate(name: str) -> bool:
    words = _words_after_run(name)
    return bool(_RATE.search(" ".join(words))) and _NOT_A_RATE.isdisjoint(words)


def is_metric(name: str) -> bool:
    """Whether a column of numbers may be worth a chart."""
    words = _words_after_run(name)
    is_counter = any(_rank(role, " ".join(words[-1:])) is not None for role in ("step", "epoch"))
    is_measure = "per" in words or any(
        test(name) for test in (is_any_loss, is_score, is_learning_rate, is_reward)
    )
    return (
        bool(words)
        and (is_measure or not (is_counter or is_step(name)))
        and words[-1] not in _OF_A_SENTENCE
        and _NOT_A_METRIC.isdisjoint(words)
        and not is_fit_label(name)
        and name not in NAMELESS
        and not name.endswith(("__MIN", "__MAX"))  # W&B's band around a line
        and not _OF_ONE_PARAMETER.match(name)
    )


def is_standard(name: str) -> bool:
    """Whether every word of it is one that we know, as in "val_loss" or "eval/top1"."""
    known = _SPLITS | _MAIN | _SUMMARY | _LOSS | {"lr", "learning", "rate"}
    return all(word in known or _SCORE.fullmatch(word) for word in words_in(name))


def without_split(name: str) -> tuple[str, ...]:
    """What "train/acc", "val_acc" and W&B's "brisk-sun-3 - acc" have in common."""
    return tuple(word for word in split_run(name)[1] if word not in _SPLITS)


def is_mean_of(name: str, other: str) -> bool:
    """As Lightning's "train_loss_epoch" is of "train_loss_step", or "avg loss" of "loss"."""
    words, others = set(words_in(name)), set(words_in(other))
    return bool(words & _SUMMARY) and words - _SUMMARY - _OF_A_STEP == others - _OF_A_STEP


def may_rise(name: str) -> bool:
    """A loss that goes up in healthy runs: an adversary's, a regulariser, or one of RL's."""
    return not _MAY_RISE.isdisjoint(words_in(name))


def split_run(name: str) -> tuple[str, tuple[str, ...]]:
    """The run and the rest of a name such as "run3/loss" or W&B's "brisk-sun-3 - loss"."""
    match = _RUN.search(name)
    return (match[0], words_in(name.replace(match[0], " ", 1))) if match else ("", words_in(name))


def _words_after_run(name: str) -> tuple[str, ...]:
    """W&B's exports put the run's name before the column's."""
    return words_in(name.rpartition(" - ")[2])


def _says_loss(words: set[str]) -> bool:
    return any(word in _LOSS or _LOSS_WORD.fullmatch(word) for word in words)


@functools.lru_cache(maxsize=4096)
def _rank(role: str, name: str) -> int | None:
    ordered = _words_after_run(name)
    words = set(ordered)
    if role == "loss":
        if ordered == ("value",):  # TensorBoard's export
            return -20
        if words & (_HELD_OUT | _NOT_A_LOSS):
            return None
        if not _says_loss(words):
            if _ADVERSARIAL.search(name):  # it says least about progress
                return -14
            return -12 + ("total" in words) if _LOSS_TERM.search(name) else None
        return (
            TOTAL_LOSS * ("loss" in words)
            - 5 * len(words & _SUMMARY)
            - len(words - _MAIN - {"loss"})
        )
    if role == "grad_norm":
        is_named = words & {"gnorm", "gradnorm", "gn"} or ("norm" in words and words & _GRADIENT)
        if words & (_HELD_OUT | _NOT_A_GRADIENT_NORM) or not (
            is_named or ordered[-1:] == ("norm",)
        ):
            return None
        return 10 * bool(is_named) + bool(words & {"total", "global"}) * 3 - len(words)
    if role == "epoch":
        is_epoch = ordered[-1:] in (("epoch",), ("ep",), ("episode",)) and len(ordered) < 3
        is_measure = _rank("loss", name) is not None or is_reward(name)
        return -len(words) if is_epoch and not is_measure else None
    if role == "reward":
        return -len(words) - 10 * is_held_out(name) if is_reward(name) else None
    if name.lower().startswith("time/"):  # a section of Stable-Baselines3's, and no duration
        return _rank(role, name.partition("/")[2])
    if words - {"time"} in _TIMESTEPS:
        return -1
    if words & {*_HELD_OUT, *_LOSS, "max", "total", "per", "time", "ms", "norm", "acc", "warmup"}:
        return None
    for place, ending in enumerate(_STEPS):
        extra = len(ordered) - len(ending)
        if ordered[-len(ending) :] == ending and extra <= (len(ending[0]) > 2):
            return -2 * place - extra
    return None

"""Programs that make a non-finite loss or gradient. A comment marks the guilty line of each.

A case takes a positive input of shape (4, 6), and a weight of that shape with a few zeros.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


class Case(NamedTuple):
    loss: Callable[[Tensor, Tensor], Tensor]
    op: str
    phase: str
    words: str

    @property
    def line(self) -> int:
        source, first = inspect.getsourcelines(self.loss)
        return first + next(index for index, text in enumerate(source) if "# guilty" in text)

    def run(self, device: torch.device | str = "cpu") -> None:
        x = 0.5 + torch.rand(4, 6, generator=torch.Generator().manual_seed(0))
        weight = torch.arange(24.0).view(4, 6) % 5 / 4
        self.loss(x.to(device), weight.to(device).requires_grad_()).backward()


CASES: dict[str, Case] = {}


def case(op: str, phase: str, words: str) -> Callable[[Any], None]:
    return lambda loss: CASES.update({loss.__name__: Case(loss, op, phase, words)})


def causal_mask(x: Tensor) -> Tensor:
    return torch.ones_like(x, dtype=torch.bool).triu(1)


@case("log", "forward", "logarithm of zero")
def log_of_zero(x, w):
    scores = (x * w).log()  # guilty
    return scores.mean()


@case("log", "forward", "logarithm of zero")
def entropy_of_an_impossible_class(x, w):
    p = w / w.sum(1, keepdim=True)
    log_p = p.log()  # guilty
    return -(p * log_p).sum()


@case("log", "forward", "negative")
def log_of_a_negative(x, w):
    hidden = torch.log(w - x)  # guilty
    return (hidden @ w.T).tanh().mean()


@case("sqrt", "forward", "negative")
def root_of_a_negative(x, w):
    deviation = (w - x).sqrt()  # guilty
    return (deviation * x).mean()


@case("sqrt", "backward", "root of zero")
def root_of_zero(x, w):
    distance = (x * w).square().sqrt()  # guilty
    return distance.mean()


@case("sqrt", "backward", "root of zero")
def root_of_zero_with_an_infinite_gradient(x, w):
    root = w.sqrt()  # guilty
    return (root * x).mean()


@case("pow", "backward", "at zero")
def power_below_one(x, w):
    focus = (x * w) ** 0.3  # guilty
    return focus.mean()


@case("pow", "forward", "fractional power")
def gamma_of_a_negative(x, w):
    corrected = (w - x) ** 2.2  # guilty
    return corrected.abs().mean()


@case("div", "forward", "0 by 0")
def mean_under_an_empty_mask(x, w):
    mask = (x > 9).float()
    mean = (w * mask).sum() / mask.sum()  # guilty
    return mean.square()


@case("div", "forward", "by zero")
def division_by_zero(x, w):
    ratio = x / w  # guilty
    return functional.mse_loss(ratio, x)


@case("mean", "forward", "empty")
def mean_of_nothing(x, w):
    selected = w[x > 9].mean()  # guilty
    return selected + w.mean()


@case("std", "forward", "two elements")
def deviation_of_one_sample(x, w):
    spread = w[:1].std(0)  # guilty
    return (x / spread).mean()


@case("exp", "forward", "overflowed")
def softmax_by_hand(x, w):
    weights = (200 * w).exp()  # guilty
    return (weights / weights.sum(1, keepdim=True) * x).mean()


@case("acos", "forward", "domain")
def angle_beyond_one(x, w):
    angle = (1.000001 * w).acos()  # guilty
    return angle.cos().mean()


@case("acos", "backward", "edge of its domain")
def angle_at_one(x, w):
    angle = w.acos()  # guilty
    return (angle * x).mean()


@case("nll_loss_forward", "forward", "every label was ignored")
def all_labels_ignored(x, w):
    labels = torch.full((4,), -100, device=x.device)
    return functional.cross_entropy(x * w, labels)  # guilty


@case("softmax", "forward", "wholly masked")
def row_wholly_masked(x, w):
    mask = causal_mask(x)
    mask[2] = True
    scores = (x * w).masked_fill(mask, -math.inf)
    attention = scores.softmax(-1)  # guilty
    return (attention @ x.T).mean()


@case("mul", "forward", "infinity by zero")
def entropy_of_masked_actions(x, w):
    log_p = (x * w).masked_fill(causal_mask(x), -math.inf).log_softmax(-1)
    terms = log_p.exp() * log_p  # guilty
    return -terms.sum()


@case("log", "forward", "logarithm of zero")
def fault_after_an_innocent_mask(x, w):
    attention = (x * w).masked_fill(causal_mask(x), -math.inf).softmax(-1)
    log_attention = attention.log()  # guilty
    return (attention * log_attention).sum()


@case("log", "backward", "untaken side")
def untaken_side_of_where(x, w):
    log_w = w.log()  # guilty
    return torch.where(w > 0, log_w, x).mean()


@case("sqrt", "forward", "untaken side")
def nan_on_the_untaken_side(x, w):
    root = (w - 0.4).sqrt()  # guilty
    return torch.where(w > 0.4, 2 * root, w).mean()


@case("mm", "forward", "float16")
def overflow_under_autocast(x, w):
    with torch.autocast(x.device.type, torch.float16):
        scores = (300 * x) @ (300 * w).T  # guilty
        attention = scores.softmax(-1)
    return attention.float().square().mean()


@case("to_copy", "forward", "float16")
def overflow_in_a_cast(x, w):
    small = (1e6 * x * w).half()  # guilty
    return small.float().mean()


@case("log", "forward", "negative")
def written_into_a_slice(x, w):
    features = torch.zeros_like(x)
    features[:2] = (w[:2] - 2).log()  # guilty
    features[2:] = w[2:]
    return (features * x).mean()


@case("sqrt", "forward", "negative")
def finite_slice_of_a_tensor_with_nan(x, w):
    padded = torch.cat([w, (-x).log()])
    root = (padded[:4] - 2).sqrt()  # guilty
    return root.mean()


@case("sqrt", "backward", "root of zero")
def inside_a_checkpoint(x, w):
    def block(hidden):
        root = hidden.sqrt()  # guilty
        return root.tanh()

    return checkpoint(block, x * w, use_reentrant=False).mean()


@case("sqrt", "backward", "root of zero")
def inside_a_reentrant_checkpoint(x, w):
    def block(hidden):
        root = hidden.sqrt()  # guilty
        return root.tanh()

    return checkpoint(block, x * w, use_reentrant=True).mean()


@case("Sign", "backward", "inputs were finite")
def custom_function(x, w):
    class Sign(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden):
            ctx.save_for_backward(hidden)
            return hidden.sign()  # guilty

        @staticmethod
        def backward(ctx, gradient):
            return gradient / ctx.saved_tensors[0].abs()

    return Sign.apply(x * w).mean()

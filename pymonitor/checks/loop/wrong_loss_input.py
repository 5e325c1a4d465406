"""A loss is given probabilities where it takes scores, or the other way round.

It is read from the loss's graph. `torch.compile` hides the operations that it compiles, so a
softmax inside a compiled model is missed.
"""

from torch import nn

from pymonitor.checks.loop.helpers.graph import VIEWS, Mistake, Term, Value, kinds
from pymonitor.diagnosis.finding import found
from pymonitor.diagnosis.registry import Check
from pymonitor.records import Finding

CHECK = Check(
    code="wrong_loss_input",
    reads=("loop",),
    headline="the loss function gets the wrong kind of input",
    advice="Fix the loss's input",
    role="cause",
    precedence=10,
)

_LOSSES = {
    "LogSoftmax": "cross_entropy",
    **dict.fromkeys(kinds("BinaryCrossEntropyWithLogits LogSigmoid"), "with_logits"),
    **dict.fromkeys(kinds("NllLoss NllLoss2D"), "nll_loss"),
}
_ACTIVATIONS = kinds("Relu LeakyRelu Gelu Tanh Sigmoid")
# A program that has these may be picking scores out with nll_loss, and normalising them itself.
_NORMALISERS = kinds("Logsumexp Log Log1P Exp Softplus")

_WORDS = {
    "softmax_into_cross_entropy": (
        "goes through {} and then into cross-entropy, which applies a softmax of its own. The "
        "gradients are flattened, and the loss cannot come near zero. Remove the softmax, and "
        "give the loss the raw scores."
    ),
    "sigmoid_into_with_logits": (
        "goes through {} and then into a with-logits loss, which applies a sigmoid of its own, so "
        "no prediction can fall below 0.5. Remove the sigmoid, and give the loss the raw scores."
    ),
    "softmax_into_with_logits": (
        "goes through {} and then into a with-logits loss, which applies a sigmoid, so no "
        "prediction can fall below 0.5. Remove the softmax, and give the loss the raw scores."
    ),
    "softmax_into_nll_loss": (
        "goes through {} and then into nll_loss, which takes log-probabilities. Use log_softmax "
        "in its place, or give the raw scores to cross_entropy."
    ),
    "scores_into_nll_loss": (
        "goes into nll_loss as raw scores, but that loss takes log-probabilities, and rewards "
        "raising every score. Use cross_entropy, or apply log_softmax first."
    ),
}


def find(terms: list[Term]) -> Mistake | None:
    for value, _, is_negated in terms:
        if not ((loss := _LOSSES.get(value.kind)) and (given := value.first_input())):
            continue
        given = given.before(VIEWS)
        what = given.kind.lower()
        if loss == "nll_loss" and what != "logsoftmax":
            if is_negated or any(term.value.kind in _NORMALISERS for term in terms):
                continue
            what = "scores" if _is_layer(given.before(VIEWS | _ACTIVATIONS)) else what
        if (kind := f"{what}_into_{loss}") in _WORDS:
            return Mistake(CHECK.code, kind, given.nearest_parameter())
    return None


def _is_layer(value: Value) -> bool:
    if value.kind == "Add":  # the bias of a linear layer whose input is not contiguous
        parts = [part.before(VIEWS) for part in value.inputs]
        return [p.kind for p in parts] == ["Mm", "AccumulateGrad"] and _is_layer(parts[0])
    is_weighted = any(part.before(VIEWS).kind == "AccumulateGrad" for part in value.inputs)
    return value.kind in ("Addmm", "Mm", "Convolution") and is_weighted


def word(
    mistake: Mistake, step: int, layer: str | None, modules: list[tuple[str, nn.Module]]
) -> Finding:
    function = mistake.kind.partition("_")[0]
    kinds = {"softmax": (nn.Softmax, nn.Softmax2d), "sigmoid": (nn.Sigmoid,)}.get(function, ())
    names = [name for name, _ in modules]
    # The graph does not know modules. One that is defined right after the layer is likely it.
    following = modules[names.index(layer) + 1 :][:1] if layer in names else []
    culprit = next((name for name, module in following if isinstance(module, kinds)), None)
    through = f"the {function} named {culprit}" if culprit else f"a {function}"
    subject = f"The output of {layer}" if layer else "The model's output"
    message = f"{subject} {_WORDS[mistake.kind].format(through)}"
    evidence = {"kind": mistake.kind, "module": culprit or layer}
    return found(CHECK.code, "warning", step, message, **evidence)

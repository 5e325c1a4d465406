"""The loss compares every prediction with every target, as `(N, 1)` against `(N,)` does.

Only a plain sum or mean over all the pairs is reported. If they are weighted first, even by a
constant, or the output got its axis from `unsqueeze`, the pairing is taken to be meant.
"""

from pymonitor.checks.loop.helpers.graph import CASTS, SUMS, Mistake, Term, Value, kinds
from pymonitor.checks.loop.helpers.torch_internals import reduced_dimensions
from pymonitor.diagnosis.finding import found
from pymonitor.diagnosis.registry import Check
from pymonitor.records import Finding

CHECK = Check(
    code="loss_broadcast",
    reads=("loop",),
    headline="the loss broadcasts two shapes that should match",
    advice="Make the shapes match",
    role="cause",
    precedence=20,
)

_FUSED_LOSSES = kinds("MseLoss SmoothL1Loss HuberLoss")
_BROADCASTS = CASTS | {"Expand"}
_READERS_OF_THE_BATCH = kinds("Addmm Mm Mv Bmm Convolution Embedding Index IndexSelect Gather")


def find(terms: list[Term]) -> Mistake | None:
    """Only a plain sum over all pairs is judged. It fits each prediction to the targets' mean,
    which no deliberate pairwise loss does."""
    mistake = None
    for value, is_plain, _ in terms:
        if not (is_plain and (pairing := _pairing_in(value)) and (sides := pairing.inputs)):
            continue
        is_torchs = pairing.kind in _FUSED_LOSSES
        shape = sides[0].shape if is_torchs else pairing.shape
        if len(shape) < 2 or shape[0] != shape[1] or shape[0] == 1:
            continue
        # torch's losses broadcast by expanding, and plain arithmetic does not.
        is_torchs |= sides[0].before(CASTS).kind == "Expand"
        sides = [side.before(_BROADCASTS) for side in sides]
        if len(sides) == 2 and _share_a_source(*sides):
            return None  # such as the second half of an energy distance
        if _is_accident(sides, shape, is_torchs):
            shapes = sides[0].shape, shape
            kind = "" if is_torchs else "by_hand"
            mistake = Mistake(CHECK.code, kind, sides[0].nearest_parameter(), shapes)
    return mistake


def _pairing_in(term: Value) -> Value | None:
    """The operation in which a prediction meets its target or its weight."""
    if term.kind in _FUSED_LOSSES:
        return term
    if term.kind not in ("Pow", "Abs", "Mul"):
        return None
    inputs = term.inputs
    if term.kind == "Mul" and (len(inputs) == 1 or inputs[0] != inputs[1]):
        return term
    difference = inputs[0].before(CASTS)
    return difference if difference.kind == "Sub" else None


def _share_a_source(first: Value, second: Value) -> bool:
    reshapes = kinds("View Squeeze Unsqueeze T Transpose Permute Slice Select")
    return first.before(reshapes) == second.before(reshapes)


def _is_accident(sides: list[Value], shape: tuple[int, ...], is_torchs: bool) -> bool:
    flat, column = shape[1:], (shape[0], 1, *shape[2:])
    shapes = {side.shape for side in sides}
    if len(shapes) < len(sides) or not shapes <= {flat, column}:
        return False
    if any(side.before(kinds("Slice")).kind == "Unsqueeze" for side in sides):
        return False  # someone asked for that axis
    return is_torchs or (len(shape) == 2 and len(sides) == 1 and _is_per_sample(sides[0]))


def _is_per_sample(value: Value) -> bool:
    """Rather than one value for each feature, in a batch that happens to be square."""
    while value.kind not in _READERS_OF_THE_BATCH and len(inputs := value.inputs) == 1:
        if value.kind in SUMS and 0 in reduced_dimensions(value.node):
            return False
        value = inputs[0]
    return value.kind != "AccumulateGrad"


def word(mistake: Mistake, step: int, layer: str | None) -> Finding:
    given, paired = mistake.shapes
    column = (paired[0], 1, *paired[2:])
    message = (
        f"The loss broadcasts {f'the output of {layer}' if layer else 'the prediction'} from "
        f"{given} to {paired}, as happens when {column} meets {paired[1:]}. Every prediction is "
        "then paired with every target, and the model learns only their mean. Give both the same "
        "shape, with squeeze(1) on the one or unsqueeze(1) on the other."
    )
    if mistake.kind == "by_hand":  # the graph has no shape for what needs no gradient
        message += f" If the targets do have the shape {paired}, there is no mistake."
    evidence = {"module": layer, "shape": list(given), "broadcast_shape": list(paired)}
    return found(CHECK.code, "warning", step, message, **evidence)

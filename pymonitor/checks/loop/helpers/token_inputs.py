"""Sets the tokens that a model was given beside the targets of its loss."""

import itertools
import re
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from pymonitor.capture.hooks import Hooks, hookable_modules
from pymonitor.capture.loss_calls import LossCall
from pymonitor.capture.tokens import IGNORE_INDEX
from pymonitor.checks.loop.helpers.readback import can_read
from pymonitor.checks.loop.helpers.torch_internals import nodes_behind
from pymonitor.compat.loss_functions import is_plain_call
from pymonitor.compat.transformers import takes_next_token_labels

# Of each input and each loss call, so many tokens are copied, or else one row.
_TOKENS = 2**14
_INPUTS_A_LOSS, _LOSSES_A_STEP = 8, 4
_CAUSAL_WORD = re.compile(r"causal|subsequent|^tri[lu]_?$", re.IGNORECASE)
# An encoder keeps one place of a recurrent layer's output, or a summary of them all.
_SUMMARIZES = re.compile(r"Select|Index|Gather|Mean|Sum|Max|Amax")
_MAX_NODES = 4096
_TAKE_MASKS = (nn.Transformer, nn.TransformerEncoder, nn.TransformerEncoderLayer)


class Pairing(NamedTuple):
    """Copies of the first rows, on their device. The targets' rows may be one shorter."""

    inputs: Tensor
    targets: Tensor
    mask: Tensor | None


class TokenLoss(NamedTuple):
    pairings: list[Pairing]  # for each input and layout that has as many places as the targets
    ignored: int


class TokenListener:
    """Attributes:
    losses: Those of the step whose targets are as many as some input's tokens.
    labels_given: The same from the model's own arguments, for a fused loss that calls no function
        of torch's, as TRL's and Liger's do not.
    mask_corners: Of a square attention mask, if one was passed.
    recurs_forwards: Whether the loss took each place's output of recurrent layers that run one way.
    """

    def __init__(self, model: nn.Module, hooks: Hooks) -> None:
        self.losses: list[TokenLoss] = []
        self.labels_given: list[TokenLoss] = []
        self.mask_corners: Tensor | None = None
        self.recurs_forwards = False
        self._recurrent_outputs: set[tuple[Any, int]] = set()  # as edges of the graph
        self._inputs: list[tuple[Tensor, Tensor | None]] = []
        self._mask: Tensor | None = None
        hookable = hookable_modules(model)
        is_one_way = not any(isinstance(m, nn.RNNBase) and m.bidirectional for m in model.modules())
        attention = next((m for m in model.modules() if isinstance(m, _TAKE_MASKS)), None)
        for module in (module for module in model.modules() if module in hookable):
            if takes_next_token_labels(module):
                hooks.around_forward(module, self._note_labels)
            if isinstance(module, nn.Embedding):
                hooks.around_forward(module, self._note_tokens)
            elif isinstance(module, nn.RNNBase) and is_one_way:
                hooks.around_forward(module, lambda *_: None, self._note_recurrence)
            elif module is model:
                hooks.around_forward(module, self._note_models_call)
            elif module is attention or any(isinstance(m, nn.Embedding) for m in module.children()):
                hooks.around_forward(module, self._note_masks)
        hooks.on_loss_calls(self._note_loss)

    def _note_models_call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._note_masks(args, kwargs)
        self._note_tokens(args[:1], {})  # which it may make one-hot, and never embed

    def _note_labels(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        tokens: Any = args[0] if args else kwargs.get("input_ids")
        is_shifted = kwargs.get("shift_labels") is not None
        labels: Any = kwargs.get("shift_labels" if is_shifted else "labels")
        if not torch.is_grad_enabled() or len(self.labels_given) >= _LOSSES_A_STEP:
            return
        if _is_plain(tokens) and tokens.ndim == 2 and _lies_beside(labels, tokens):
            mask = mask if _lies_beside(mask := kwargs.get("attention_mask"), tokens) else None
            pairings = _pair(tokens, labels if is_shifted else labels[:, 1:], mask)
            if batch_first := next(pairings, None):
                self.labels_given.append(TokenLoss([batch_first], IGNORE_INDEX))

    def _note_masks(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        if not torch.is_grad_enabled():
            return
        if "attention_mask" in kwargs:
            self._mask = mask if _is_plain(mask := kwargs["attention_mask"]) else None
        for mask in filter(_is_plain, (*args[1:], *kwargs.values())):
            is_square = mask.ndim == 2 and mask.shape[0] == mask.shape[1] > 1
            if is_square and (mask.is_floating_point() or mask.dtype == torch.bool):
                last = len(mask) - 1
                self.mask_corners = mask.detach()[::last, ::last].flatten().clone()

    def _note_tokens(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        tokens = args[0] if args else None
        if torch.is_grad_enabled() and _is_plain(tokens):
            assert tokens is not None
            is_new = all(tokens is not known for known, _ in self._inputs)
            if is_new and tokens.ndim == 2 and tokens.dtype in (torch.int32, torch.int64):
                is_its_own = self._mask is not None and self._mask.shape == tokens.shape
                self._inputs.append((tokens, self._mask if is_its_own else None))
                del self._inputs[:-_INPUTS_A_LOSS]

    def _note_recurrence(self, output: Any) -> None:
        sequence = output[0].data if isinstance(output[0], PackedSequence) else output[0]
        if _is_plain(sequence) and sequence.grad_fn is not None:
            self._recurrent_outputs.add((sequence.grad_fn, sequence.output_nr))

    def _note_loss(self, call: LossCall) -> None:
        if call.ignore_index is None or not call.result.requires_grad:
            return
        if len(self.losses) < _LOSSES_A_STEP and can_read(targets := call.target):
            pairings = [p for tokens, mask in self._inputs for p in _pair(tokens, targets, mask)]
            if pairings:
                self.losses.append(TokenLoss(pairings, call.ignore_index))
                self.recurs_forwards |= _uses_every_place(call.result, self._recurrent_outputs)
        self._inputs, self._mask, self._recurrent_outputs = [], None, set()


def _uses_every_place(loss: Tensor, outputs: set[tuple[Any, int]]) -> bool:
    nodes = itertools.islice(nodes_behind([loss.grad_fn]), _MAX_NODES if outputs else 0)
    users = [(edge, node) for node in nodes for edge in node.next_functions if edge in outputs]
    is_summarized = any(_SUMMARIZES.match(node.name()) for _, node in users)
    return bool(outputs) and {edge for edge, _ in users} == outputs and not is_summarized


def _is_plain(value: Any) -> bool:
    return is_plain_call(value, value) and can_read(value)


def _lies_beside(value: Any, tokens: Tensor) -> bool:
    return _is_plain(value) and value.shape == tokens.shape


def _pair(tokens: Tensor, targets: Tensor, mask: Tensor | None) -> Iterator[Pairing]:
    """Either side may have the batch first or the positions first."""
    for inputs, attended in ((tokens, mask), (tokens.T, None)):
        rows, length = inputs.shape
        if not rows or targets.numel() not in (rows * length, rows * (length - 1)) or length < 2:
            continue
        kept = slice(max(_TOKENS // length, 1))
        for laid_out in (targets.reshape(rows, -1), targets.reshape(-1, rows).T):
            its_mask = None if attended is None else attended[kept].clone()
            yield Pairing(inputs[kept].clone(), laid_out[kept].clone(), its_mask)


def takes_tokens(model: nn.Module) -> bool:
    return any(isinstance(module, nn.Embedding | nn.RNNBase) for module in model.modules())


def end_tokens(model: nn.Module) -> set[int]:
    """As Transformers keeps them."""
    tokens: set[int] = set()
    for module in model.modules():
        for name in ("config", "generation_config"):
            value = getattr(vars(module).get(name), "eos_token_id", None)
            tokens.update(t for t in (value if type(value) is list else [value]) if type(t) is int)
    return tokens


def is_causal(model: nn.Module) -> bool:
    """Whether its layers say that no position sees a later one, which an autoencoder's do."""
    modules = list(model.modules())
    settings = [vars(m).get(name) for m in modules for name in ("is_causal", "causal")]
    if flags := [setting for setting in settings if type(setting) is bool]:
        return any(flags)
    kinds = {type(module) for module in modules}
    own = (kind for kind in kinds if not kind.__module__.startswith(("torch.", "transformers.")))
    codes = (getattr(method, "__code__", None) for kind in own for method in vars(kind).values())
    return any(_masks_the_future(code) for code in codes if isinstance(code, CodeType))


def _masks_the_future(code: CodeType) -> bool:
    keywords = [word for each in code.co_consts if type(each) is tuple for word in each]
    if "is_causal" in keywords and any(each is True for each in code.co_consts):
        return True
    return any(map(_CAUSAL_WORD.search, code.co_names))

"""Takes what a skipped batch has poisoned out of buffers whose meaning is not known.

Such a buffer may be a codebook, an observer's range or a mask, and the program may have just
changed it. So a skip does not put all of it back, as it does a running statistic.

A buffer is not repaired if it is registered after the first step, is a strided view, or is not on
the GPU that holds the gradients.
"""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from pymonitor import _native, torch_internals
from pymonitor.model.copies import Copies, are_alike

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Up to this size, saving a buffer costs no more than finding out whether it has changed.
_SMALL_BYTES = 2**18
# For the copies of larger ones. A copy of a memory bank could exhaust a device, and double a step.
_LARGE_BYTES = 2**28
# Of that, for buffers that have never changed. Most never will.
_UNCHANGED_BYTES = 2**27
# A write through `.data` leaves no trace on a tensor. On the host a sample of the values shows it.
# A device cannot be read, so there the copy is renewed at this interval.
_SAMPLED_ELEMENTS = 256
_RENEWAL_STEPS = 100


class BufferVerdict(Protocol):
    def can_reach(self, tensor: Tensor) -> bool: ...
    def repair_and_save(
        self, live: list[Tensor], saved: list[Tensor | None], due: list[bool]
    ) -> None: ...


class _Source(NamedTuple):
    buffers: Any
    saved: dict[str, Tensor]
    name: str
    is_large: bool


class Buffers:
    def __init__(self) -> None:
        self._modules: weakref.WeakKeyDictionary[nn.Module, tuple[Copies, list[str]]]
        self._modules = weakref.WeakKeyDictionary()
        self._sources: list[_Source] = []
        self._marks: dict[object, object] = {}  # of large buffers, when last saved
        self._layouts: int | None = None
        self._steps = self._large_bytes = 0

    @property
    def has_any(self) -> bool:
        return bool(self._modules)

    def find(self, named: Iterable[tuple[nn.Module, list[str]]]) -> None:
        """Takes each module with the names of its buffers. One that is `None` may be set later."""
        known, self._modules = self._modules, weakref.WeakKeyDictionary()
        for module, names in named:
            buffers = torch_internals.buffers_of(module)
            if names := [n for n in names if buffers[n] is None or buffers[n].dtype in _DTYPES]:
                copies = known[module][0] if module in known else Copies.attach(module, self)
                self._modules[module] = copies, names
        self._match_all(is_sound=self._layouts is None)

    def detach(self) -> None:
        for module, (copies, _) in self._modules.items():
            copies.detach(module, self)

    def accept_current(self) -> None:
        for module, (copies, _) in self._modules.items():
            copies(module)

    def repair_and_save(self, verdict: BufferVerdict) -> None:
        if not self._modules:
            return
        if self._look_up() != self._layouts:
            self._match_all(is_sound=False)
        self._steps += 1
        live, saved, due = [], [], []
        for buffers, copies, name, is_large in self._sources:
            if not verdict.can_reach(buffer := buffers[name]):
                continue
            is_due = not is_large or self._has_changed(_key_of(copies, name, buffer), buffer)
            if is_due and name not in copies and self._large_bytes + buffer.nbytes <= _LARGE_BYTES:
                copies[name] = _first_copy(buffer, is_sound=False)
                self._large_bytes += buffer.nbytes
            if is_due or name in copies:
                is_renewed = self._steps % _RENEWAL_STEPS == 0 and not buffer.is_cpu
                live.append(buffer)
                saved.append(copies.get(name))
                due.append(name in copies and (is_due or is_renewed))
        if live:
            verdict.repair_and_save(live, saved, due)

    def _has_changed(self, key: object, buffer: Tensor) -> bool:
        earlier, self._marks[key] = self._marks[key], _mark_of(buffer)
        return earlier != self._marks[key]

    def _look_up(self) -> int:
        """A forward pass may replace a buffer, and a load its copy."""
        tensors = []
        for module, (copies, names) in self._modules.items():
            buffers = torch_internals.buffers_of(module)
            tensors += [torch_internals.buffer_in(buffers, name) for name in names]
            tensors += copies.saved.values()
        return _native.layout_signature(tensors)

    def _match_all(self, is_sound: bool) -> None:
        """Follows the buffers to another device, dtype or shape."""
        self._sources, self._large_bytes = [], 0
        seen = set()
        for module, (copies, names) in self._modules.items():
            buffers, saved = torch_internals.buffers_of(module), copies.saved
            for name in names:
                live = torch_internals.buffer_in(buffers, name)
                if not _is_dense(live) or id(live) in seen:
                    saved.pop(name, None)
                    continue
                seen.add(id(live))
                if is_large := live.nbytes > _SMALL_BYTES:
                    self._marks.setdefault(_key_of(saved, name, live), _mark_of(live))
                if name in saved and saved[name].shape == live.shape:
                    saved[name] = _laid_out_like(saved[name], live)
                elif not is_large or self._large_bytes + live.nbytes <= _UNCHANGED_BYTES:
                    saved[name] = _first_copy(live, is_sound)
                else:
                    saved.pop(name, None)
                self._large_bytes += live.nbytes if is_large and name in saved else 0
                self._sources.append(_Source(buffers, saved, name, is_large))
        self._layouts = self._look_up()


def repair(live: Tensor, saved: Tensor | None) -> None:
    """Puts back the elements that have become NaN, infinite or vast. csrc/cuda/repair.cu agrees."""
    live = live.data  # so that a backward pass still to come finds its tensors' versions
    if saved is None:
        with torch.inference_mode(live.is_inference()):
            live.nan_to_num_(0, torch.inf, -torch.inf)
        return
    is_vast = live.abs() / _native.VAST_BUFFER_GROWTH > saved.abs() + 1
    poisoned = is_vast | (live.isinf() & (live != saved)) | (live.isnan() & ~saved.isnan())
    # From zero to minus infinity is how a mask is closed.
    if (poisoned & ~((live < 0) & (saved == 0))).any():
        with torch.inference_mode(live.is_inference()):
            live.copy_(torch.where(poisoned, saved, live))


def _first_copy(live: Tensor, is_sound: bool) -> Tensor:
    """If this step's batch may have made the buffer, zero is all that a NaN can go back to."""
    with torch.inference_mode(False):
        copy = live.detach().clone()
        return copy if is_sound else copy.nan_to_num_(0, torch.inf, -torch.inf)


def _laid_out_like(saved: Tensor, live: Tensor) -> Tensor:
    if are_alike(saved, live) and saved.stride() == live.stride():
        return saved
    with torch.inference_mode(False):
        return torch.empty_like(live).copy_(saved, non_blocking=not live.is_cpu)


def _key_of(saved: dict[str, Tensor], name: str, live: Tensor) -> object:
    """A buffer that has moved gets a new mark, so that the move is not taken for a change."""
    return id(saved), name, live.device, live.dtype


def _mark_of(live: Tensor) -> object:
    sample = b""
    if live.is_cpu:
        spacing = live.numel() // _SAMPLED_ELEMENTS | 1  # odd, or it would keep to a few columns
        spaced = live.detach().as_strided([live.numel() // spacing], [spacing])
        sample = spaced.contiguous().view(torch.uint8).numpy().tobytes()
    return live.data_ptr(), torch_internals.version_of(live), sample


def _is_dense(live: Tensor | None) -> bool:
    """Whether it fills a block of memory, so that a clone has its elements in the same order."""
    if live is None or not torch_internals.is_plain(live) or live.dtype not in _DTYPES:
        return False
    order = sorted(range(live.ndim), key=live.stride, reverse=True)
    return live.numel() > 0 and live.permute(order).is_contiguous()

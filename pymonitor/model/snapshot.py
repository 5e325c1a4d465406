"""One normalisation layer's saved statistics, which follow what the program does to them.

By the time of `step`, a bad batch has overwritten whatever the program had put there since the
last one. So a forward pre-hook saves such changes first. On an ordinary step it copies nothing.
Compiled and scripted layers run no hook, so there a count of the writes has to show such changes.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from pymonitor import torch_internals
from pymonitor.compat import hook_tables
from pymonitor.model.copies import Copies, are_alike, copy_into

# Each buffer, and its value in a new layer.
INITIAL = {"running_mean": 0, "running_var": 1, "num_batches_tracked": 0}
_MOMENTS = ("running_mean", "running_var")
# An edit before this many steps in a row is part of the step, as DDP's broadcast of buffers is.
_ROUTINE_EDITS = 4


class Snapshot(Copies):
    """`saved` is as of the latest accepted step, and `earlier` as before the latest jump."""

    def __init__(self) -> None:
        super().__init__()
        self.earlier: dict[str, Tensor] = {}
        self._passes, self._usual_passes = 0, 1  # in train mode, since the last step and before it
        self._has_trained = False  # on one of those passes
        self._gradient: object = None  # as it was before the latest
        self._marks: object = None
        self._edited_steps = 0
        self._count, self._usual_count = 0, -1  # of writes: up to the last step, and within it

    def __call__(self, layer: nn.Module, incompatible_keys: object = None) -> None:
        for name, live in statistics_of(layer).items():
            copy_into(self.saved, name, live)
            copy_into(self.earlier, name, live)
        self._marks = _marks_of(layer)

    def match(self, name: str, live: Tensor) -> None:
        """Follows a statistic to another device or dtype, or out of a lazy or meta state."""
        for copies in (self.saved, self.earlier):
            copy = copies.get(name)
            with torch.inference_mode(False):
                if copy is None or copy.shape != live.shape:
                    copies[name] = torch.full_like(live, INITIAL[name])
                elif not are_alike(copy, live):
                    copies[name] = copy.to(live)

    def await_first_batch(self, layer: nn.Module) -> None:
        """Until then a program may load weights through `.data`, which leaves no mark."""
        self.await_batch(layer)
        self._marks, self._usual_count = ..., -1

    def await_batch(self, layer: nn.Module) -> None:
        """Call it when the statistics have been saved or restored."""
        self._usual_passes, self._passes = self._passes or self._usual_passes, 0
        self._has_trained = False
        self._marks, count = _marks_of(layer), _count_writes(layer)
        self._count, self._usual_count = count, count - self._count
        _HOOK.add_to(layer)

    def before_forward(self, layer: nn.Module) -> None:
        if self._has_trained or not (layer.training or torch.is_grad_enabled()):
            return
        gradient = torch_internals.mark_of_gradient(layer)
        if self._passes == 0:
            self._edited_steps = self._edited_steps + 1 if self._is_edited(layer) else 0
            is_programs = 0 < self._edited_steps < _ROUTINE_EDITS
        else:
            has_new_gradient = gradient is not None and self._gradient not in (gradient, ...)
            self._has_trained = has_new_gradient or torch_internals.is_in_backward()
            # More passes than a step has, with no backward pass among them, are a recalibration.
            is_programs = self._passes >= self._usual_passes and not self._has_trained
        self._gradient = gradient if torch.is_grad_enabled() else ...
        self._passes += layer.training
        if is_programs and not torch_internals.has_borrowed_buffers(layer):
            self._save_if_finite(layer)

    def before_step(self, layer: nn.Module) -> None:
        """With no hook, the program's writes cannot be told from the batch's, so all are kept."""
        if self._passes == 0 and _count_writes(layer) - self._count > self._usual_count:
            self._save_if_finite(layer)

    def _is_edited(self, layer: nn.Module) -> bool:
        buffers = torch_internals.buffers_of(layer)
        for name in _MOMENTS:
            live, saved = torch_internals.buffer_in(buffers, name), self.saved.get(name)
            if saved is None or not torch_internals.is_plain(live):
                return False
            # The values also show a write through `.data`, but a device cannot be asked for them.
            if live.is_cpu and saved.is_cpu and not torch.equal(live, saved):
                return True
        return self._marks != _marks_of(layer)

    def _save_if_finite(self, layer: nn.Module) -> None:
        """All or nothing, since a batch that overflows the variance leaves a vast mean."""
        if not (statistics := statistics_of(layer)):
            return
        mean, variance = (statistics[name].isfinite().all() for name in _MOMENTS)
        for name, live in statistics.items():
            self.match(name, live)
            values = torch.where(mean & variance, live.detach(), self.saved[name])
            self.saved[name].copy_(values)
            self.earlier[name].copy_(values)


class _Hook(hook_tables.UnlistedHook):
    """One serves all layers, so that they can share compiled code."""

    def add_to(self, layer: nn.Module) -> None:
        if hook_tables.add_standing_hook(layer, self):
            torch_internals.compile_only_inline(_Hook.__call__)

    def __call__(self, layer: nn.Module, args: object) -> None:
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):  # type: ignore[attr-defined, no-untyped-call]
            _before_forward(layer)


_HOOK = _Hook()


@torch_internals.never_compiled
def _before_forward(layer: nn.Module) -> None:
    if snapshot := Snapshot.of(layer):
        snapshot.before_forward(layer)


def remove_hooks(layers: Iterable[nn.Module]) -> None:
    for layer in layers:
        hook_tables.remove_standing_hook(layer)


def statistics_of(layer: nn.Module) -> dict[str, Tensor]:
    """Empty unless the mean and the variance both hold values that can be protected."""
    buffers = torch_internals.buffers_of(layer)
    found = {
        name: buffer
        for name in INITIAL
        if torch_internals.is_plain(buffer := torch_internals.buffer_in(buffers, name))
        and buffer.is_contiguous()
        and buffer.element_size() > 1
    }
    return found if all(n in found and found[n].is_floating_point() for n in _MOMENTS) else {}


def _marks_of(layer: nn.Module) -> object:
    buffers = torch_internals.buffers_of(layer)
    mean = torch_internals.buffer_in(buffers, "running_mean")
    variance = torch_internals.buffer_in(buffers, "running_var")
    if not (type(mean) is type(variance) is Tensor) or mean.is_cpu:
        return None
    version_of = torch_internals.version_of
    return id(mean), version_of(mean), id(variance), version_of(variance)


def _count_writes(layer: nn.Module) -> int:
    """It grows with each edit in place and each pass in train mode, and needs no device."""
    buffers, count = torch_internals.buffers_of(layer), 0
    for name in INITIAL:
        if type(live := torch_internals.buffer_in(buffers, name)) is Tensor:
            count += torch_internals.version_of(live)
    return count

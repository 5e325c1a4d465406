"""An emulated CUDA device, in which CPU tensors play the device's.

The emulated kernels and torch's own operators share one queue, so the host can run ahead of both.
"""

import contextlib
import ctypes
import functools
import math
from collections import deque
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from pymonitor import _native, devices, self_check

_READING_METHODS = {
    *("item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__", "__index__"),
}
_READING_OPERATORS = {"aten::_local_scalar_dense", "aten::equal", "aten::nonzero"}


class HostRead(RuntimeError):
    pass


class EmulatedCard:
    device = torch.device("cpu")
    cuda_stream = 0x5EED

    def __init__(self):
        self.simt = ctypes.CDLL(_native.__file__)
        self.simt.simt_launches.restype = self.simt.simt_last_stream.restype = ctypes.c_int64
        self.reads = 0
        self.queue = deque()
        self._is_capturing = self._forbids_reads = False
        self._next_launch = None
        # The real allocator reuses memory only in stream order, which this stands in for.
        self.allocations = []

    def __enter__(self):
        self._stack = contextlib.ExitStack()
        for context in (
            mock.patch.dict(self_check._obstacles, clear=True),
            mock.patch.object(self_check, "_warned", set()),
            mock.patch.multiple(
                devices,
                is_host=lambda device: False,
                is_cuda=lambda device: True,
                make_current=lambda device: contextlib.nullcontext(),
                current_stream=lambda device: self,
                is_capturing=lambda: self._is_capturing,
                pinned_zeros=self._pinned_zeros,
                waits_allowed=contextlib.nullcontext,
            ),
            _Reads(self),
        ):
            self._stack.enter_context(context)
        return self

    def __exit__(self, *error):
        self._stack.close()

    @contextlib.contextmanager
    def running_behind(self):
        """Inside, the device does nothing until the host waits for it."""
        self._next_launch = self.simt.simt_launches()
        self.simt.simt_defer(1)
        try:
            with _Deferral(self):
                yield
        finally:
            self.finish()
            self.simt.simt_defer(0)
            self._next_launch = None

    @contextlib.contextmanager
    def no_reads(self):
        with self.running_behind(), mock.patch.object(self, "_forbids_reads", True):
            yield

    def capture(self, work):
        """Records the work without running it, and returns a function that replays it."""
        with self.no_reads(), mock.patch.object(self, "_is_capturing", True):
            try:
                work()
            finally:
                self.enqueue(lambda: None)
                graph = list(self.queue)
                self.queue.clear()
        return lambda: [_run(entry) for entry in graph]

    def query(self):
        """As a stream's. Each call lets the device take one step forward."""
        if self._is_capturing:
            raise HostRead("a stream cannot be queried during a capture")
        self._collect_launches()
        if self.queue:
            _run(self.queue.popleft())
        return not self.queue

    def finish(self):
        while not self.query():
            pass

    def read(self, what):
        if self._forbids_reads:
            raise HostRead(f"{what} would wait for the device: a synchronizing CUDA operation")
        self.reads += 1
        self.finish()

    def enqueue(self, work):
        self._collect_launches()
        self.queue.append(work)

    def _collect_launches(self):
        if self._next_launch is not None:
            first, self._next_launch = self._next_launch, self.simt.simt_launches()
            for launch in range(first, self._next_launch):
                self.queue.append(functools.partial(self.simt.simt_run, ctypes.c_int64(launch)))

    def _pinned_zeros(self, words):
        assert not self._is_capturing
        with _disable_current_modes():
            return torch.zeros(words, dtype=torch.int64)


def _run(work):
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        work()


class _Reads(TorchFunctionMode):
    def __init__(self, card):
        super().__init__()
        self._card = card

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if name not in _READING_METHODS:
            return func(*args, **(kwargs or {}))
        self._card.read(name)
        with _disable_current_modes():
            return args[0].clone() if name == "cpu" else func(*args, **(kwargs or {}))


class _Deferral(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self._card = card

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        work = functools.partial(func, *args, **(kwargs or {}))
        schema = func._schema
        if schema.name in _READING_OPERATORS:
            with torch._C.DisableTorchFunction():
                self._card.read(schema.name)
                return work()
        if func.namespace != "aten" or func.is_view or schema.name == "aten::lift_fresh":
            return work()
        if schema.is_mutable:
            self._card.enqueue(work)
            return (kwargs or {}).get("out", args[0]) if schema.returns else None

        result = work()
        outputs = _tensors_in(result)
        self._card.allocations += outputs
        for output in outputs:
            output.fill_(math.nan if output.is_floating_point() else 77)
        if "empty" not in schema.name:
            self._card.enqueue(lambda: torch._foreach_copy_(outputs, _tensors_in(work())))
        return result


def _tensors_in(result):
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]

"""A stand-in for torch.cuda. Under it, pymonitor and torch's optimizers run unpatched."""

import contextlib
from unittest import mock

import torch

from pymonitor.backends import self_check
from pymonitor.backends.probe import Probe
from tests.autograd_thread import backward_on_autograds_thread
from tests.simt.disguise import Disguise
from tests.simt.memory import device_of
from tests.simt.operators import Operators
from tests.simt.runtime import DEVICES, Event, Graph, Runtime, Stream


@contextlib.contextmanager
def emulated_cuda():
    runtime = Runtime()
    operators = Operators(runtime)
    cuda, disguise = _Cuda(runtime), Disguise(runtime, operators)
    functions = {name: getattr(cuda, name) for name in vars(_Cuda) if "__" not in name}
    group = torch._C._group_tensors_by_device_and_dtype
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    with (
        mock.patch.dict(self_check._obstacles, clear=True),
        mock.patch.object(self_check, "_warned", set()),
        mock.patch.multiple(
            torch.cuda,
            set_device=runtime.set_device,
            current_stream=runtime.current_stream,
            synchronize=runtime.synchronize,
            **functions,
        ),
        # What an optimizer asks before it checks `capturable`.
        mock.patch.multiple(
            torch.accelerator,
            current_accelerator=lambda check_available=False: torch.device("cuda"),
            current_stream=runtime.current_stream,
        ),
        mock.patch.multiple(
            torch._C,
            _group_tensors_by_device_and_dtype=lambda *a: _group_by_device(group, *a),
            _dispatch_has_kernel_for_dispatch_key=lambda name, key: has_kernel(
                name, "CPU" if key == "CUDA" else key
            ),
        ),
        # Or backward() would hand itself to the disguise, which is then off until it returns.
        mock.patch.multiple(torch.autograd, has_torch_function=lambda tensors: False),
        backward_on_autograds_thread(),
        torch.compiler.set_stance("force_eager"),  # the compiler would trace the disguise
        runtime.running(),
        operators,
        mock.patch.object(Probe, "check", disguise.around(Probe.check)),
        disguise,
    ):
        yield runtime


class _Cuda:
    def __init__(self, runtime):
        self.runtime = runtime

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def device_count(self):
        return DEVICES

    def get_device_name(self, device=None):
        return "an emulated device"

    def current_device(self):
        return self.runtime.device

    def memory_allocated(self, device=None):
        self.runtime.check_thread()
        return 2**20

    def manual_seed_all(self, seed):
        pass

    def is_current_stream_capturing(self):
        return self.runtime.current_stream().is_capturing()

    def get_sync_debug_mode(self):
        return self.runtime.sync_debug_mode

    def set_sync_debug_mode(self, mode):
        self.runtime.sync_debug_mode = {"default": 0, "error": 2}.get(mode, mode)

    def Stream(self, device=None):
        return Stream(self.runtime, self.runtime.index_of(device))

    def Event(self, enable_timing=False):
        return Event(self.runtime)

    def CUDAGraph(self):
        return Graph(self.runtime)

    def _sleep(self, cycles):
        self.runtime.current_stream().queue.append((lambda: None, ()))

    @contextlib.contextmanager
    def device(self, device):
        earlier = self.runtime.device
        self.runtime.set_device(device)
        try:
            yield
        finally:
            self.runtime.set_device(earlier)

    def set_stream(self, stream):
        self.runtime.set_device(stream.device)
        self.runtime.current[stream.device_index] = stream

    @contextlib.contextmanager
    def stream(self, stream):
        earlier = self.runtime.current_stream(stream.device)
        with self.device(stream.device):
            self.set_stream(stream)
            try:
                yield
            finally:
                self.set_stream(earlier)

    @contextlib.contextmanager
    def graph(self, graph):
        self.runtime.synchronize()
        with self.stream(stream := self.Stream()), mock.patch.object(stream, "graph", graph):
            yield


def _group_by_device(group, lists, with_indices=False):
    """torch's own groups by where the tensors really are."""
    grouped = {}
    for (_, dtype), (_, indices) in group(lists, True).items():
        for index in dict.fromkeys(device_of(lists[0][i]) for i in indices):
            picks = [i for i in indices if device_of(lists[0][i]) == index]
            device = torch.device("cpu") if index is None else torch.device("cuda", index)
            parts = [[tensors[i] for i in picks] if tensors else [] for tensors in lists]
            grouped[device, dtype] = parts, picks if with_indices else []
    return grouped

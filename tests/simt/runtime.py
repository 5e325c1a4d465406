"""Two emulated devices, with their streams, events and graphs.

Our kernels and torch's operators share each stream's queue. Work runs at once unless its stream is
behind, in which case it runs only when the host waits for it.
"""

import contextlib
import ctypes
import threading
import time
from collections import deque

import torch
from torch.utils._python_dispatch import _disable_current_modes

from pymonitor import _native
from pymonitor.torch_internals import is_in_backward
from tests.simt import memory

DEVICES = 2
_INVALID_VALUE = 1


class _Launch(ctypes.Structure):
    _fields_ = (
        ("id", ctypes.c_int64),
        ("kernel", ctypes.c_void_p),
        ("parameters", ctypes.POINTER(ctypes.c_int64)),
        ("parameter_words", ctypes.c_int64),
        ("stream", ctypes.c_void_p),
        ("holds_gil", ctypes.c_int),
    )


_HOOKS = {
    "on_launch": ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_Launch)),
    "on_map": ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64),
    "device_of": ctypes.CFUNCTYPE(ctypes.c_int, ctypes.py_object),
}


class _Hooks(ctypes.Structure):
    _fields_ = tuple(_HOOKS.items())


@contextlib.contextmanager
def undisguised():
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


class Stream:
    def __init__(self, runtime, device, is_default=False):
        self._runtime, self.queue = runtime, deque()
        self.device, self.device_index = torch.device("cuda", device), device
        self.cuda_stream = 0 if is_default else id(self)
        self.is_behind = False
        self.graph = None  # the one that is being captured
        runtime.streams.append(self)

    def enqueue(self, work, storages=()):
        """`storages` are those that the work needs and torch's allocator does not know of."""
        self._runtime.check_thread()
        if self.graph:
            self.graph.nodes.append((work, storages))
        elif self.is_behind or self.queue:
            self.queue.append((work, storages))
        else:
            self._run(work, storages)

    def query(self):
        """Each call lets the stream take one step forward."""
        self._refuse_in_capture()
        if self.queue:
            self._run(*self.queue.popleft())
        return not self.queue

    def synchronize(self):
        self._runtime.note_wait("Stream.synchronize")
        self.drain()

    def drain(self):
        while not self.query():
            pass

    def wait_stream(self, other):
        other.drain()

    def is_capturing(self):
        return self.graph is not None

    def _refuse_in_capture(self):
        self._runtime.check_thread()
        if any(stream.graph for stream in self._runtime.streams):
            raise RuntimeError("operation not permitted when stream is capturing")

    def _run(self, work, storages):
        for storage in storages:
            # Device memory is reused only later on the stream that it was allocated on.
            if storage.place.stream is not self and memory.is_freed(storage):
                self._runtime.faults.append("a kernel ran on memory that was freed")
        with undisguised(), torch._C._AutoDispatchBelowADInplaceOrView(), torch.no_grad():
            work()


class Event:
    def __init__(self, runtime):
        self._runtime, self._stream, self._time = runtime, None, None

    def record(self, stream=None):
        self._stream = stream or self._runtime.current_stream()
        self._stream.enqueue(lambda: setattr(self, "_time", time.perf_counter()))

    def query(self):
        return self._time is not None

    def synchronize(self):
        while not self.query():
            self._stream.query()

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)


class Graph:
    def __init__(self, runtime):
        self._runtime, self.nodes = runtime, []

    def replay(self):
        for work, storages in self.nodes:
            outside = [storage for storage in storages if not storage.place.is_in_graph_pool]
            if any(map(memory.is_freed, outside)):
                self._runtime.faults.append("a graph was replayed on memory that was freed")
            self._runtime.current_stream().enqueue(work)


class Runtime:
    def __init__(self):
        self.simt = ctypes.CDLL(_native.__file__)
        self.faults = []  # what a real card would not report, but get wrong
        self.trapped = []  # the waits that sprang the sync trap
        self.kernels = []  # the address of each one launched
        self.fails_at = None  # the length of `kernels` at which a launch is refused
        self.reads = self.device = self.sync_debug_mode = 0
        self.streams = []
        self.current = [Stream(self, device, is_default=True) for device in range(DEVICES)]
        self._addresses = memory.AddressBook()
        self._thread = threading.get_ident()

    @contextlib.contextmanager
    def running(self):
        hooks = _Hooks(*(kind(getattr(self, f"_{name}")) for name, kind in _HOOKS.items()))
        self.simt.simt_set_hooks(ctypes.byref(hooks))
        try:
            yield
            self.synchronize()
        finally:
            self.simt.simt_set_hooks(None)
            self.set_device(0)
        assert not self.faults, self.faults[0]

    def index_of(self, device):
        if isinstance(device, str):
            device = torch.device(device)
        index = getattr(device, "index", device)
        return self.device if index is None else index

    def set_device(self, device):
        self.check_thread()
        self.device = self.index_of(device)
        self.simt.simt_set_current_device(self.device)

    def current_stream(self, device=None):
        self.check_thread()
        return self.current[self.index_of(device)]

    def new_place(self, device):
        stream = self.current_stream(device)
        return memory.Place(stream.device_index, stream, stream.is_capturing())

    def adopt(self, tensor, device):
        """Takes a host tensor's very memory for the device's."""
        return memory.put(tensor, self.new_place(device))

    def note_wait(self, what):
        if self.sync_debug_mode:
            self.trapped.append(what)
            raise RuntimeError(f"{what} is a synchronizing CUDA operation")
        self.reads += 1

    def wait(self, what, device):
        """As every blocking copy does, for the current stream alone."""
        self.note_wait(what)
        self.current_stream(device).drain()

    def synchronize(self, device=None):
        for stream in self.streams:
            stream.drain()

    def check_thread(self):
        if threading.get_ident() != self._thread and not is_in_backward():
            self.faults.append(f"{threading.current_thread().name} made a CUDA call")

    def _on_launch(self, pointer):
        launch, stream = pointer.contents, self.current_stream()
        if len(self.kernels) == self.fails_at:
            return _INVALID_VALUE
        self.kernels.append(launch.kernel)
        storages = self._addresses.find(launch.parameters[: launch.parameter_words])
        places = [getattr(storage, "place", None) for storage in storages]
        for is_wrong, fault in (
            ((launch.stream or 0) != stream.cuda_stream, "on a stream that is not the current one"),
            (launch.holds_gil, "with the GIL held, though a launch can block"),
            (None in places, "on pageable memory"),
            (any(p and p.device not in (None, self.device) for p in places), "on another device"),
        ):
            if is_wrong:
                self.faults.append(f"a kernel was launched {fault}")
                return _INVALID_VALUE
        launch_id = ctypes.c_int64(launch.id)
        stream.enqueue(lambda: self.simt.simt_run(launch_id), storages)
        return 0

    def _on_map(self, address):
        """Nothing says that a capture allows it, so here it does not."""
        places = [getattr(storage, "place", None) for storage in self._addresses.find([address])]
        is_allowed = places == [memory.PINNED] and not self.current_stream().is_capturing()
        return 0 if is_allowed else _INVALID_VALUE

    def _device_of(self, tensor):
        self._addresses.note(tensor)
        device = memory.device_of(tensor)
        return -1 if device is None else device

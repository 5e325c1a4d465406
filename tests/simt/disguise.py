"""Makes a tensor on an emulated device look like a CUDA tensor to Python."""

import contextlib

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from pymonitor import ops
from tests.simt import memory
from tests.simt.memory import device_of, tensors_in
from tests.simt.operators import is_working_out_shapes
from tests.simt.runtime import undisguised

_READING = {"tolist", "__repr__", "__format__", "__reduce_ex__"}
_FROM_HOST_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_ABOUT_THE_DEVICE = {
    "device": lambda index: torch.device("cuda", index),
    "is_cuda": lambda index: True,
    "is_cpu": lambda index: False,
    "get_device": lambda index: index,
}
# Inside an operator the disguise would be off.
_OUR_OPERATORS = {
    torch.ops.pymonitor.grad_stats: ops._grad_stats,
    torch.ops.pymonitor.update_loss_stats: ops._update_loss_stats,
}


class Disguise(TorchFunctionMode):
    def __init__(self, runtime, operators):
        super().__init__()
        self._runtime, self._operators = runtime, operators

    def around(self, function):
        """For what a dispatch mode calls: it runs inside an operator, where the disguise is off."""

        def call(*args):
            is_on = self in _get_current_function_mode_stack()
            with torch._C._EnableTorchFunction(), contextlib.nullcontext() if is_on else self:
                return function(*args)

        return call

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if is_working_out_shapes():
            return func(*args, **kwargs)
        if name == "__get__":
            name = func.__self__.__name__ if hasattr(func.__self__, "__name__") else name
            if name not in _ABOUT_THE_DEVICE:
                return func(*args)
        if func in _OUR_OPERATORS:
            with self:
                return _OUR_OPERATORS[func](*args, **kwargs)
        if func is Tensor.backward:  # whose hooks would otherwise see no disguise
            with self:
                return torch.autograd.backward(*args, kwargs.pop("gradient", None), **kwargs)
        devices = map(device_of, tensors_in(args[:1]) or tensors_in((args, kwargs)))
        device = next((index for index in devices if index is not None), None)

        if name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)
        if name == "is_pinned":
            return memory.place_of(args[0]) is memory.PINNED
        if name == "pin_memory":
            return self._pin(args[0].clone())
        if kwargs.pop("pin_memory", False):
            return self._pin(func(*args, **kwargs))
        if kwargs.get("device") is not None and name != "_parse_to":
            return self._create(func, name, args, kwargs)
        if device is None:
            return func(*args, **kwargs)
        if name in _ABOUT_THE_DEVICE:
            return _ABOUT_THE_DEVICE[name](device)
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert a cuda tensor to numpy")
        if name in _READING:
            self._runtime.wait(name, device)
            with undisguised():
                return func(*args, **kwargs)
        if name == "__deepcopy__":
            return args[1].setdefault(id(args[0]), args[0].detach().clone())
        earlier, self._operators.ambient_device = self._operators.ambient_device, device
        try:
            return func(*args, **kwargs)
        finally:
            self._operators.ambient_device = earlier

    def _index_of(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        return self._runtime.index_of(device) if device.type == "cuda" else None

    def _pin(self, tensor):
        if self._runtime.current_stream().is_capturing():
            raise RuntimeError("operation not permitted when stream is capturing")
        return memory.put(tensor, memory.PINNED)

    def _create(self, func, name, args, kwargs):
        device = self._index_of(kwargs["device"])
        with undisguised():
            if device is None:
                return func(*args, **kwargs)
            needs_grad = kwargs.pop("requires_grad", False)
            values = func(*args, **{**kwargs, "device": "cpu"})
            tensor = self._operators.allocate(torch.empty_like(values), device)
            if "empty" not in name:
                self._operators.copy(tensor, values, non_blocking=name not in _FROM_HOST_DATA)
        return tensor.requires_grad_(needs_grad)

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        if name != "to":
            args = (name,) if name == "cpu" or not args else args
        source = device_of(tensor)
        if args and isinstance(args[0], Tensor):
            target, dtype, non_blocking = device_of(args[0]), args[0].dtype, False
        else:
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
            target = source if device is None else self._index_of(device)
        if target == source:
            layout = kwargs.get("memory_format", torch.preserve_format)
            return tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout)
        with undisguised():
            if tensor.is_sparse:
                self._runtime.wait("a blocking copy", source)
                place = None if target is None else self._runtime.new_place(target)
                return memory.put(tensor.clone(), place)
            moved = torch.empty_like(tensor, dtype=dtype)
            if target is not None:
                self._operators.allocate(moved, target)
            return self._operators.copy(moved, tensor.detach(), non_blocking)

"""Runs torch's operators on the emulated devices: in stream order, and on one device at a time."""

import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simt import memory
from tests.simt.memory import Address, device_of, map_tensors, tensors_in

# The host needs their result, or its size.
_READING = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "_unique2"}
_TAKING_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}


def is_working_out_shapes():
    """DTensor does that on fake tensors."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


class Operators(TorchDispatchMode):
    def __init__(self, runtime):
        super().__init__()
        self._runtime = runtime
        # That of the call from Python, whose own temporaries have no input to take a device from.
        self.ambient_device = None

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if is_working_out_shapes():
            return func(*args, **(kwargs or {}))
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a DTensor comes back as its local tensor
        with torch._C.DisableTorchFunction():
            return self._dispatch(func, args, kwargs or {})

    def copy(self, target, source, non_blocking=False):
        sides = device_of(target), device_of(source)
        device = sides[1] if sides[0] is None else sides[0]
        is_pageable_target = sides[0] is None and memory.place_of(target) is not memory.PINNED
        if is_pageable_target or (None in sides and not non_blocking):
            self._runtime.wait("a blocking copy", device)
            return target.copy_(source)
        if None not in sides and sides[0] != sides[1]:
            self._runtime.current_stream(sides[1]).drain()
        self._enqueue(device, torch.Tensor.copy_, (target, source), {})
        return target

    def allocate(self, tensor, device):
        """Until the queued work has filled it, it holds rubbish."""
        tensor.fill_(math.nan if tensor.is_floating_point() else 1)
        return self._runtime.adopt(tensor, device)

    def _dispatch(self, func, args, kwargs):
        inputs, name = tensors_in((args, kwargs)), func.overloadpacket.__name__
        places = set(map(device_of, inputs))
        devices = places - {None} if inputs else {self.ambient_device} - {None}
        if not devices or func.namespace == "profiler":
            return func(*args, **kwargs)
        if name == "copy_":
            return self.copy(*args, **kwargs)
        if name.startswith("_foreach_") and len(set(map(device_of, args[0]))) > 1:
            for index in range(len(args[0])):  # torch's slow path, here for those in place only
                parts = [[arg[index]] if isinstance(arg, list) else arg for arg in args]
                self._dispatch(func, parts, kwargs)
            return None
        if len(places) > 1:
            _refuse_mixed_devices(func, name, args, inputs, devices)
        (device,) = devices
        is_sparse = any(tensor.is_sparse for tensor in inputs)
        if not is_sparse and (func.is_view or torch.Tag.inplace_view in func.tags):
            return func(*args, **kwargs)

        stream = self._runtime.current_stream(device)
        if name in _READING or (name == "index" and any(t.dtype == torch.bool for t in inputs[1:])):
            self._runtime.wait(f"aten::{name}", device)
        elif is_sparse or func.namespace != "aten" or "sparse" in name:
            stream.drain()  # cannot be put off, but on a card the host would not wait for it
        elif stream.is_behind or stream.queue or stream.is_capturing():
            return self._put_off(func, name, args, kwargs, device)
        result = func(*args, **kwargs)
        for tensor in _new_tensors_in(result):
            self._runtime.adopt(tensor, device)
        return result

    def _put_off(self, func, name, args, kwargs, device):
        if func._schema.is_mutable:
            self._enqueue(device, func, args, kwargs)
            return kwargs.get("out", args[0]) if func._schema.returns else None
        # Only for the shapes. Batch norm changes its statistics though its schema does not say so.
        result = func(*(map_tensors(torch.clone, args) if "batch_norm" in name else args), **kwargs)
        outputs = [self.allocate(tensor, device) for tensor in _new_tensors_in(result)]
        if outputs and "empty" not in name:

            def fill(targets, args, kwargs):
                torch._foreach_copy_(targets, tensors_in(func(*args, **kwargs)))

            self._enqueue(device, fill, (outputs, args, kwargs), {})
        return result

    def _enqueue(self, device, func, args, kwargs):
        stream, addresses = self._runtime.current_stream(device), []

        def hold(tensor):
            if memory.place_of(tensor) is None:
                return tensor.clone()  # pageable memory is read at the launch
            if not stream.is_capturing():
                return tensor
            addresses.append(Address(tensor))
            return addresses[-1]

        held = map_tensors(hold, (args, kwargs))

        def work():
            args, kwargs = map_tensors(Address.tensor, held, Address)
            func(*args, **kwargs)

        stream.enqueue(work, [address.storage for address in addresses])


def _new_tensors_in(result):
    return [tensor for tensor in tensors_in(result) if memory.place_of(tensor) is None]


def _refuse_mixed_devices(func, name, args, inputs, devices):
    """Only a number may stay on the host, and not even that in a fused optimizer's lists."""
    on_host = [tensor for tensor in inputs if device_of(tensor) is None]
    written = tensors_in(args[0]) if func._schema.is_mutable else []
    must_be_there = tensors_in(args) if name.startswith("_fused_") else written
    if (
        len(devices) > 1
        or any(device_of(tensor) is None for tensor in must_be_there)
        or (name not in _TAKING_HOST_INDICES and any(tensor.dim() for tensor in on_host))
    ):
        raise RuntimeError(f"{name} expected all tensors to be on the same device")

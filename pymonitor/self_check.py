"""Decides whether the CUDA kernels can be trusted on a device, by trying them once."""

import logging
import math

import torch

from pymonitor import _native, cuda_backend, devices
from pymonitor.policy import Policy, native_policy
from pymonitor.records import Labels, Note, decode
from pymonitor.step import Step
from pymonitor.tensors import view_all

_obstacles: dict[torch.device, str | None] = {}
_warned: set[str] = set()


def kernel_obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot be used on this accelerator, or `None` if they can."""
    if device not in _obstacles:
        _obstacles[device] = _find_obstacle(device)
    return _obstacles[device]


def has_kernels(device: torch.device) -> bool:
    """Like `kernel_obstacle`, for callers with no warning of their own to give."""
    obstacle = kernel_obstacle(device)
    if obstacle and obstacle not in _warned:
        _warned.add(obstacle)
        logging.getLogger("pymonitor").warning(
            "pymonitor uses torch's operators, and waits for the device: %s.", obstacle
        )
    return obstacle is None


def _find_obstacle(device: torch.device) -> str | None:
    if not devices.is_cuda(device):
        return f"there are no kernels for the device {device}, which is not NVIDIA's"
    if _native.CUDA_VERSION is None:
        return "it was built without CUDA. Reinstall it with PYMONITOR_CUDA=1"
    with devices.make_current(device):
        if devices.is_capturing():
            raise RuntimeError(
                f"pymonitor checks its kernels on the first use of {device}, which cannot be "
                "inside a graph capture: make the same call once before capturing"
            )
        try:
            with devices.waits_allowed():
                is_right = _gives_known_answers(device)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            return (
                f"its kernels, built with CUDA {_native.CUDA_VERSION} for "
                f"{_native.CUDA_ARCHITECTURES}, do not run on {device} ({error}). Update the "
                "driver, or reinstall it with a toolkit and TORCH_CUDA_ARCH_LIST that suit the card"
            )
    return (
        None if is_right else f"its kernels failed their self-check on {device}. Please report it"
    )


def _gives_known_answers(device: torch.device) -> bool:
    def filled(length: int, value: float, dtype: torch.dtype) -> torch.Tensor:
        return torch.full((length,), value, dtype=dtype, device=device)

    # Tensor, norm, count. The first is unaligned and spans several chunks.
    cases = {
        "float32": (filled(40_001, 3, torch.float32)[1:], 600, 0),
        "bfloat16": (filled(100, 2.0**100, torch.bfloat16), 10 * 2.0**100, 0),
        "float64": (filled(18, 2, torch.float64)[::2], 6, 0),
        "float16": (filled(21, math.inf, torch.float16), math.inf, 21),
    }
    names = tuple(cases)
    views = view_all([tensor for tensor, _, _ in cases.values()], names.__getitem__)
    norms, nonfinite = filled(4, 0, torch.float64), filled(4, 0, torch.int64)
    state, flags = filled(_native.GUARD_STATE_WORDS, 0, torch.int64), filled(1, 0, torch.int64)
    ring = _native.Ring(devices.pinned_zeros(256))

    cuda_backend.measure(views, norms, nonfinite)
    loss = filled(1, 2.5, torch.float64)
    step = Step(native_policy(Policy()), norms, nonfinite, len(names), loss=loss)
    cuda_backend.judge(state, step, ring, flags, [])
    if flags.view(torch.float32).tolist() != [1, 1] or ring.finished != 1:
        return False
    records = list(decode(ring.take(), lambda *_: Note(Labels(names))))
    return [(r.reason, r.loss, r.param_norms, r.nonfinite) for r in records] == [
        (
            "nonfinite_grad",
            2.5,
            {name: norm for name, (_, norm, _) in cases.items()},
            {name: count for name, (_, _, count) in cases.items() if count},
        )
    ]

"""`pymonitor info`."""

import argparse
import platform

import torch

from pymonitor import __version__, _native
from pymonitor.backends.reinstall import build_problem
from pymonitor.backends.self_check import kernel_obstacle


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> int:
    facts = describe_machine()
    for index in range(torch.cuda.device_count()):
        facts[f"cuda:{index}"] = describe_cuda(torch.device("cuda", index))
    if not torch.cuda.device_count():
        facts["cuda"] = "torch sees no device" if torch.version.cuda else "this torch has no CUDA"
    facts["other devices"] = "torch operators, one read a step"
    for name, value in facts.items():
        print(f"{name:<16} {value}")
    return 0


def describe_machine() -> dict[str, str]:
    threads = f"{torch.get_num_threads()} threads" if _native.HAS_OPENMP else "1 thread (no OpenMP)"
    return {
        "pymonitor": __version__,
        "torch": torch.__version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "instruction set": _native.active_instruction_set(),
        "cpu": f"native kernels, {threads}",
        "cuda build": (
            f"CUDA {_native.CUDA_VERSION} for {_native.CUDA_ARCHITECTURES}"
            if _native.CUDA_VERSION
            else f"none: {build_problem()}"
        ),
    }


def describe_cuda(device: torch.device) -> str:
    obstacle = kernel_obstacle(device)
    backend = f"torch operators, because {obstacle}" if obstacle else "native kernels, checked"
    return f"{torch.cuda.get_device_name(device)}: {backend}"

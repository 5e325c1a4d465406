"""Show versions, the instruction set and the back ends."""

import argparse
import platform
from importlib import metadata

import torch

from pymonitor import _native


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> int:
    for name, value in describe_machine().items():
        print(f"{name:<16} {value}")
    return 0


def describe_machine() -> dict[str, str]:
    threads = f"{torch.get_num_threads()} threads" if _native.HAS_OPENMP else "1 thread (no OpenMP)"
    return {
        "pymonitor": metadata.version("pymonitor"),
        "torch": torch.__version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "instruction set": _native.active_instruction_set(),
        "cpu": f"native kernels, {threads}",
        "other devices": "torch operators, one read a step",
    }

"""Asks the NVIDIA driver about this machine, and says how well a CUDA toolkit suits it."""

import ctypes
from collections.abc import Collection
from typing import NamedTuple

Release = tuple[int, int]

_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute
_OLDEST_CARD = 70
OLDEST_TOOLKIT = (11, 8)  # for cudaLaunchKernelEx
_LAST_TOOLKIT_FOR_VOLTA = (12, 9)


class Toolkit(NamedTuple):
    release: Release
    architectures: Collection[int]


class Machine(NamedTuple):
    driver: Release | None  # the newest CUDA that it runs
    cards: list[int]  # their architectures, such as 86


def probe() -> Machine:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Machine(None, [])

    def ask(function: str, *arguments: int) -> int:
        """Zero on a failure, such as every call of the toolkit's stub library."""
        answer = ctypes.c_int()
        return 0 if getattr(library, function)(ctypes.byref(answer), *arguments) else answer.value

    if not (version := ask("cuDriverGetVersion")):
        return Machine(None, [])
    count = 0 if library.cuInit(0) else ask("cuDeviceGetCount")
    cards = {
        10 * ask("cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MAJOR, device)
        + ask("cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MINOR, device)
        for device in (ask("cuDeviceGet", index) for index in range(count))
    }
    return Machine((version // 1000, version % 1000 // 10), sorted(cards - {0}))


def why_cards_are_too_old(machine: Machine) -> str | None:
    if machine.cards and not _new_enough(machine.cards):
        return f"the kernels need a card of sm_{_OLDEST_CARD} or newer, not sm_{machine.cards[-1]}"
    return None


def fit(machine: Machine, toolkit: Toolkit) -> int:
    """Zero if what the toolkit builds would not run here. Each card with machine code adds one."""
    if _is_too_new(toolkit, machine):
        return 0
    # A card that is newer than the toolkit runs its PTX.
    if machine.cards and machine.cards[-1] < min(_new_enough(toolkit.architectures), default=0):
        return 0
    return 1 + sum(_has_code_for(card, toolkit) for card in _new_enough(machine.cards))


def builds_all(architectures: Collection[int], toolkit: Toolkit) -> bool:
    return set(_new_enough(architectures)) <= set(toolkit.architectures)


def mismatch(machine: Machine, toolkit: Toolkit) -> str | None:
    name = f"CUDA {dotted(toolkit.release)}"
    if machine.driver and _is_too_new(toolkit, machine):
        return f"{name} is too new for this driver, which runs CUDA {dotted(machine.driver)}"
    for card in _new_enough(machine.cards):
        if not _has_code_for(card, toolkit):
            return f"{name} has no machine code for this sm_{card} card"
    return None


def toolkit_to_install(machine: Machine) -> str:
    # The driver's own release knows every card that the driver does, unless it has dropped one.
    driver = machine.driver or _LAST_TOOLKIT_FOR_VOLTA
    release = (12, 6) if driver == (12, 7) else max(driver, OLDEST_TOOLKIT)  # 12.7 has no toolkit
    if min(_new_enough(machine.cards), default=75) < 75:
        release = min(release, _LAST_TOOLKIT_FOR_VOLTA)
    first = "Update the driver, install" if release[0] > driver[0] else "Install"
    # This one brings a C++ compiler and C headers that it accepts, however new the system's are.
    conda = f"`conda create -n nvcc -c conda-forge cuda-nvcc={dotted(release)}`"
    how = f" (as with {conda})" if release >= (12, 0) else ""
    return f"{first} the CUDA {dotted(release)} toolkit{how} and set CUDACXX to its nvcc"


def dotted(release: Release) -> str:
    return "{}.{}".format(*release)


def _is_too_new(toolkit: Toolkit, machine: Machine) -> bool:
    """A driver runs the machine code of any toolkit of its own major release."""
    return machine.driver is not None and toolkit.release[0] > machine.driver[0]


def _has_code_for(card: int, toolkit: Toolkit) -> bool:
    return any(built // 10 == card // 10 and built <= card for built in toolkit.architectures)


def _new_enough(architectures: Collection[int]) -> list[int]:
    return [number for number in architectures if number >= _OLDEST_CARD]


if __name__ == "__main__":
    print(probe())

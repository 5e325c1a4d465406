"""Chooses the nvcc that builds the kernels, or says why there is none and what to do.

find_nvcc.py requirement [CMAKE_ARG...]   prints what setup.py is to fetch from PyPI, if anything
find_nvcc.py compiler [CMAKE_ARG...]      prints JSON for cuda.cmake
"""

import json
import os
import re
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parent))  # which PYTHONSAFEPATH leaves out

import cards
import toolkits
from cards import Machine, Toolkit
from toolkits import Settings, Unusable

# The first release that takes GCC 16. Those before 13.2 also clash with glibc 2.43. Any driver of
# CUDA 13 runs its machine code, which is built for each card. PyPI has no nvcc of CUDA 12.
PYPI_TOOLKIT = Toolkit((13, 4), (75, 80, 86, 87, 88, 89, 90, 100, 103, 107, 110, 120, 121))
# The parts are pinned together: nvcc alone would take a newer nvvm than it can use.
_REQUIREMENT = f"cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]=={cards.dotted(PYPI_TOOLKIT.release)}.*"

# Whoever shows a reason fills this in, since the command depends on how pymonitor was installed.
_BUILD_AGAIN = "{build again}"


class Compiler(NamedTuple):
    nvcc: str
    host: str
    toolkit: Toolkit


class Search(NamedTuple):
    chosen: Compiler | None
    faults: list[Unusable]
    releases: list[cards.Release]  # of every nvcc that is new enough


def search(machine: Machine, settings: Settings) -> Search:
    """Takes, of the nvccs that work, the one that serves the machine best."""
    found, faults = {}, []
    for nvcc in toolkits.installed_nvccs(settings):
        try:
            found[nvcc] = toolkits.describe(nvcc)
        except Unusable as fault:
            faults.append(fault)
    releases = [toolkit.release for toolkit in found.values()]
    listed = re.findall(r"(\d+)\.(\d)", settings.get("TORCH_CUDA_ARCH_LIST", ""))
    requested = {int(major + minor) for major, minor in listed}

    def merit(nvcc: str) -> tuple[int, bool]:
        return cards.fit(machine, found[nvcc]), cards.builds_all(requested, found[nvcc])

    for nvcc in sorted(found, key=merit, reverse=True):
        try:
            host = toolkits.accepted_host_compiler(nvcc, settings)
        except Unusable as fault:
            faults.append(fault)
        else:
            return Search(Compiler(nvcc, host, found[nvcc]), faults, releases)
    return Search(None, faults, releases)


def needs_pypi(machine: Machine, settings: Settings) -> bool:
    choice = settings.get("PYMONITOR_CUDA", "")
    is_wanted = choice == "1" or (not choice and machine.driver)
    if not is_wanted or settings.get("CUDACXX"):
        return False
    fit = cards.fit(machine, PYPI_TOOLKIT)
    if chosen := search(machine, settings).chosen:
        return fit > cards.fit(machine, chosen.toolkit)
    is_for_other_machines = choice and settings.get("TORCH_CUDA_ARCH_LIST")
    return bool(fit or is_for_other_machines)


def explain(machine: Machine, settings: Settings, failed: Search) -> str:
    """The causes, and one cure."""
    if hopeless := cards.why_cards_are_too_old(machine):
        return hopeless
    causes = [fault.cause for fault in failed.faults] or ["nvcc was not found"]
    cures = [fault.cure for fault in failed.faults if fault.cure]
    if settings.get("CUDACXX"):
        cures.append("Unset CUDACXX or set it to another nvcc")
    elif not cards.fit(machine, PYPI_TOOLKIT):
        causes.append(f"PyPI's nvcc would not do, as {cards.mismatch(machine, PYPI_TOOLKIT)}")
    elif PYPI_TOOLKIT.release not in failed.releases:
        is_wanted = machine.driver or settings.get("PYMONITOR_CUDA")
        skipped = "the build was not isolated" if is_wanted else "there was no NVIDIA driver"
        causes.append(f"no nvcc was taken from PyPI, as {skipped}")
        return f"{'; '.join(causes)}. To take one, {_BUILD_AGAIN}"
    cures.append(cards.toolkit_to_install(machine))
    return f"{'; '.join(causes)}. {cures[0]}, then {_BUILD_AGAIN}"


def answer_for_cmake(machine: Machine, settings: Settings) -> dict[str, str]:
    if settings.get("PYMONITOR_CUDA") == "0":
        return {"nvcc": "", "problem": f"PYMONITOR_CUDA was 0. To add the kernels, {_BUILD_AGAIN}"}
    result = search(machine, settings)
    if not result.chosen:
        return {"nvcc": "", "problem": explain(machine, settings, result)}
    nvcc, host, toolkit = result.chosen
    problem = cards.why_cards_are_too_old(machine)
    if not problem and (mismatch := cards.mismatch(machine, toolkit)):
        problem = f"{mismatch}. {cards.toolkit_to_install(machine)}, then {_BUILD_AGAIN}"
    return {
        "nvcc": nvcc,
        "problem": problem or "",
        "host": host,
        "library_options": shlex.join(toolkits.library_options(nvcc)),
        "supported": ";".join(map(str, toolkit.architectures)),  # a list, to CMake
        "cards": ";".join(map(str, machine.cards)),
    }


def read_settings(cmake_arguments: list[str]) -> Settings:
    """The environment, with CMake's variables under the names and precedence that it gives them."""
    definitions = (re.fullmatch(r"(?:-D)?(\w+)(?::\w+)?=(.+)", word) for word in cmake_arguments)
    defined = {found[1]: found[2] for found in definitions if found}
    settings = dict(os.environ)
    for name, variable in (("CUDACXX", "CMAKE_CUDA_COMPILER"), ("CUDAFLAGS", "CMAKE_CUDA_FLAGS")):
        settings[name] = defined.get(variable) or settings.get(name, "")
    if not settings.get("CUDAHOSTCXX"):
        settings["CUDAHOSTCXX"] = defined.get("CMAKE_CUDA_HOST_COMPILER", "")
    return settings


def main(question: str, *cmake_arguments: str) -> None:
    machine, settings = cards.probe(), read_settings(list(cmake_arguments))
    if question == "compiler":
        print(json.dumps(answer_for_cmake(machine, settings)))
    elif needs_pypi(machine, settings):
        print(_REQUIREMENT)


if __name__ == "__main__":
    main(*sys.argv[1:])

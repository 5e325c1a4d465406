"""Lists the nvccs that are installed, and tries them.

`settings` is the environment, with the variables that CMake reads there for CUDA.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from cards import OLDEST_TOOLKIT, Toolkit, dotted

Settings = Mapping[str, str]

SYSTEM_FOLDERS = ("/usr/local", "/opt")

# The headers that the kernels use. It is linked too, since a toolkit can be installed in part.
_TRIAL = """
#include <cuda_fp16.h>
#include <algorithm>
#include <string>
#include <vector>
int main() { return cudaGetLastError(); }
"""


class Unusable(Exception):
    """Why an nvcc cannot build the kernels, and the cure if that is not another toolkit."""

    def __init__(self, cause: str, cure: str = "") -> None:
        self.cause, self.cure = cause, cure


def installed_nvccs(settings: Settings) -> list[str]:
    """Those that the user is likelier to mean come first."""
    if named := settings.get("CUDACXX"):
        return [shutil.which(named) or named]
    homes = filter(None, map(settings.get, ("CUDA_HOME", "CUDA_PATH")))
    system = [path for folder in SYSTEM_FOLDERS for path in Path(folder).glob("cuda*")]
    folders = [
        *(Path(home, "bin") for home in homes),
        *map(Path, os.get_exec_path(settings)),
        Path(sys.prefix, "bin"),  # of a conda environment that is not active
        *(path / "bin" for path in _default_then_newest(system)),
        *(Path(path, "nvidia/cu13/bin") for path in sys.path),  # PyPI's
    ]
    return _programs(folder / "nvcc" for folder in folders)


def describe(nvcc: str) -> Toolkit:
    banner = _run([nvcc, "--version"]).stdout
    if not (found := re.search(r"release (\d+)\.(\d+)", banner)):
        raise Unusable(f"{nvcc} does not run as an nvcc ({_first_error(banner)})")
    if (release := (int(found[1]), int(found[2]))) < OLDEST_TOOLKIT:
        needed = dotted(OLDEST_TOOLKIT)
        raise Unusable(f"{nvcc} is of CUDA {dotted(release)}, and the kernels need {needed}")
    listed = _run([nvcc, "--list-gpu-code"]).stdout
    return Toolkit(release, list(map(int, re.findall(r"sm_(\d+)", listed))))


def library_options(nvcc: str) -> list[str]:
    """Some of PyPI's nvccs look for the runtime in lib64, but the wheels put it in lib."""
    folder = Path(nvcc).parent.parent / "lib"
    return [f"-L{folder}"] if (folder / "libcudart_static.a").exists() else []


def accepted_host_compiler(nvcc: str, settings: Settings) -> str:
    """The first C++ compiler with which nvcc builds a trial. It is empty for nvcc's default."""
    named = settings.get("CUDAHOSTCXX")
    complaints = []
    for host in [shutil.which(named) or named] if named else ["", *_compilers(nvcc, settings)]:
        trial = _build_trial(nvcc, host, settings.get("CUDAFLAGS", ""))
        if trial.returncode == 0:
            return host
        complaints.append(trial.stdout)

    limits = [re.search(r"gcc versions later than (\d+)", complaint) for complaint in complaints]
    if limit := all(limits) and limits[0]:
        if named:
            cause = f"{nvcc} takes no g++ after {limit[1]}, and CUDAHOSTCXX is {named}"
            raise Unusable(cause, f"Install g++-{limit[1]} and set CUDAHOSTCXX to it")
        cause = f"{nvcc} takes no g++ after {limit[1]}, and only later ones were found"
        raise Unusable(cause, f"Install g++-{limit[1]}, or set CUDAHOSTCXX to one that old")
    error = _first_error(complaints[limits.index(None)])
    if named:
        cause = f"{nvcc} cannot build a trial program with {named} ({error})"
        raise Unusable(cause, "Correct or unset CUDAHOSTCXX")
    raise Unusable(f"{nvcc} cannot build a trial program ({error})")


def _compilers(nvcc: str, settings: Settings) -> list[str]:
    # conda puts one beside its nvcc, with the machine's name in front.
    name = re.compile(rf"({platform.machine()}-conda-linux-gnu-)?g\+\+(-\d+)?")
    folders = [Path(nvcc).parent, *map(Path, os.get_exec_path(settings))]
    found = [
        path
        for folder in folders
        if os.access(folder, os.R_OK)
        for path in _default_then_newest(folder.glob("*g++*"))
        if name.fullmatch(path.name)
    ]
    return _programs([settings.get("CXX", ""), *found])


def _build_trial(nvcc: str, host: str, flags: str) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "trial.cu")).write_text(_TRIAL)
        options = [
            *shlex.split(flags),
            *library_options(nvcc),
            *([f"-ccbin={host}"] if host else []),
        ]
        return _run([nvcc, "-std=c++17", *options, str(source), "-o", f"{folder}/trial"])


def _default_then_newest(paths: Iterable[Path]) -> list[Path]:
    """As in cuda, cuda-12.10, cuda-12.9."""

    def age(path: Path) -> list[int]:
        return [-int(number) for number in re.findall(r"[-.](\d+)", path.name)]

    return sorted(paths, key=age)


def _programs(names: Iterable[str | Path]) -> list[str]:
    """Those that can be run, each under the first of its names."""
    found: dict[Path, str] = {}
    for program in filter(None, map(shutil.which, map(str, names))):
        found.setdefault(Path(program).resolve(), str(Path(program).absolute()))
    return list(found.values())


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            env={**os.environ, "LC_ALL": "C"},  # since the messages are searched
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            check=False,
        )
    except OSError as error:
        return subprocess.CompletedProcess(command, 1, error.strerror)


def _first_error(output: str) -> str:
    lines = [line.strip() for line in output.splitlines() if line.strip()] or ["it says nothing"]
    return next((line for line in lines if re.search("error|fatal|cannot", line)), lines[0])[:300]

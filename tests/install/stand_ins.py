"""What stands in for a user's machine: its nvccs, its compilers and its Python."""

import shutil
import sys
import sysconfig
from pathlib import Path

from tests.builds import ROOT, run

SETTINGS = dict.fromkeys(
    ("PYMONITOR_CUDA", "TORCH_CUDA_ARCH_LIST", "CUDACXX", "CUDAHOSTCXX", "CUDAFLAGS"), ""
)
_CMAKE = shutil.which("cmake", path=sysconfig.get_path("scripts")) or shutil.which("cmake")
_ARCHITECTURES = {
    "11.5": "60 70 75 80 86",
    "11.8": "60 70 75 80 86 89 90",
    "12.4": "60 70 75 80 86 89 90",
    "12.9": "60 70 75 80 86 89 90 100 103 120 121",
    "13.0": "75 80 86 87 88 89 90 100 110 103 120 121",
    "13.4": "75 80 86 87 88 89 90 100 110 103 120 121 107",
}
TOO_NEW = "host_config.h:137:2: error: #error -- gcc versions later than 13 are not supported!"


def program(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def stand_in_nvcc(folder, release, accepts="", complaint=TOO_NEW):
    """It builds anything, provided that its arguments hold `accepts`, which is a shell pattern."""
    return program(
        folder / "nvcc",
        f"""case "$*" in
          --version) echo "Cuda compilation tools, release {release}, V{release}.88";;
          --list-gpu-code) printf 'sm_%s\\n' {_ARCHITECTURES[release]};;
          *{accepts}*) ;;
          *) printf '%s\\n' 'In file included from cuda_runtime.h:82' '{complaint}' >&2; exit 1;;
        esac""",
    )


def run_cuda_cmake(folder, environment, shown, *options):
    """Runs cuda.cmake up to where it would need a real nvcc, and there prints `shown`."""
    (script := folder / "configure.cmake").write_text(f"""
        cmake_minimum_required(VERSION 3.24)
        set(Python_EXECUTABLE "{sys.executable}")
        macro(enable_language)
          message("builds {shown}")
          return()
        endmacro()
        include({ROOT}/cmake/cuda.cmake)
    """)
    result = run([_CMAKE, *options, "-P", script], environment, folder, check=False)
    return result.returncode, " ".join(result.stdout.split())


def environment_beside_torch(folder):
    """A new venv that sees this one's packages, pip among them, but for pymonitor."""
    run([sys.executable, "-m", "venv", "--without-pip", folder])
    (site,) = folder.glob("lib/python*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "pymonitor" not in package.name:
            (site / package.name).symlink_to(package)
    return folder / "bin/python", site

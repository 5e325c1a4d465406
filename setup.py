"""Drives CMake and Ninja. CMakeLists.txt describes the build; pyproject.toml the package."""

import os
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).resolve().parent
# Not imported, since the folder's name is that of the cmake package.
cards = SimpleNamespace(**runpy.run_path(str(ROOT / "cmake" / "cards.py")))

# The parts are pinned together: nvcc alone would take a newer nvvm than it can use.
NVCC_FROM_PYPI = "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]=={}.{}.*".format(
    *cards.PYPI_TOOLKIT.release
)


def needs_nvcc_from_pypi() -> bool:
    choice = os.environ.get("PYMONITOR_CUDA", "")
    # The places that cmake/cuda.cmake looks in.
    folders = (os.environ.get("CUDA_HOME"), "/usr/local/cuda")
    places = ["nvcc", *(f"{folder}/bin/nvcc" for folder in folders if folder)]
    if choice not in ("", "1") or os.environ.get("CUDACXX") or any(map(shutil.which, places)):
        return False
    if choice and os.environ.get("TORCH_CUDA_ARCH_LIST"):
        return True  # a build for other machines
    machine = cards.probe()
    return bool(choice or machine.driver) and cards.is_worth_fetching(machine)


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        output = Path(self.get_ext_fullpath(self.extensions[0].name)).resolve().parent
        # --fresh, because a cache would point into an earlier isolated environment.
        configure = [
            *("--fresh", "-G", "Ninja", "-S", str(ROOT), "-B", self.build_temp),
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
            f"-DPython_EXECUTABLE={sys.executable}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        for arguments in (configure, ["--build", self.build_temp]):
            if subprocess.run(["cmake", *arguments], check=False).returncode != 0:
                raise CompileError("the extension did not build: CMake's message is above")


setup(
    ext_modules=[Extension(f"pymonitor.{name}", sources=[]) for name in ("_native", "_rule")],
    setup_requires=[NVCC_FROM_PYPI] if needs_nvcc_from_pypi() else [],
    cmdclass={"build_ext": CMakeBuild},
)

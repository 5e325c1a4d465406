"""Drives CMake and Ninja. CMakeLists.txt describes the build; pyproject.toml the package."""

import ctypes.util
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

# The parts are pinned together: nvcc alone would take a newer nvvm than it can use.
NVCC_FROM_PYPI = "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]==13.0.*"


def needs_nvcc_from_pypi() -> bool:
    choice = os.environ.get("PYMONITOR_CUDA", "")
    is_wanted = choice == "1" or (not choice and ctypes.util.find_library("cuda") is not None)
    # The places that cmake/cuda.cmake looks in.
    folders = (os.environ.get("CUDA_HOME"), "/usr/local/cuda")
    places = ["nvcc", *(f"{folder}/bin/nvcc" for folder in folders if folder)]
    return is_wanted and not os.environ.get("CUDACXX") and not any(map(shutil.which, places))


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        # --fresh, because a cache would point into an earlier isolated environment.
        configure = [
            *("--fresh", "-G", "Ninja", "-S", str(Path(__file__).resolve().parent)),
            *("-B", self.build_temp),
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
            f"-DPython_EXECUTABLE={sys.executable}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        for arguments in (configure, ["--build", self.build_temp]):
            if subprocess.run(["cmake", *arguments], check=False).returncode != 0:
                raise CompileError("the extension did not build: CMake's message is above")


setup(
    ext_modules=[Extension("pymonitor._native", sources=[])],
    setup_requires=[NVCC_FROM_PYPI] if needs_nvcc_from_pypi() else [],
    cmdclass={"build_ext": CMakeBuild},
)

"""Drives CMake and Ninja. CMakeLists.txt describes the build; pyproject.toml the package."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).resolve().parent
CMAKE_ARGS = shlex.split(os.environ.get("CMAKE_ARGS", ""))


def nvcc_from_pypi() -> list[str]:
    command = [sys.executable, "-B", str(ROOT / "cmake/find_nvcc.py"), "requirement", *CMAKE_ARGS]
    return subprocess.check_output(command, text=True).split()


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        output = Path(self.get_ext_fullpath(self.extensions[0].name)).resolve().parent
        # --fresh, because a cache would point into an earlier isolated environment.
        configure = [
            *("--fresh", "-G", "Ninja", "-S", str(ROOT), "-B", self.build_temp),
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
            f"-DPython_EXECUTABLE={sys.executable}",
            *CMAKE_ARGS,
        ]
        for arguments in (configure, ["--build", self.build_temp]):
            if subprocess.run(["cmake", *arguments], check=False).returncode != 0:
                raise CompileError("the extension did not build: CMake's message is above")


setup(
    ext_modules=[Extension(f"pymonitor.{name}", sources=[]) for name in ("_native", "_rule")],
    setup_requires=nvcc_from_pypi(),
    cmdclass={"build_ext": CMakeBuild},
)

"""Drives CMake and Ninja. CMakeLists.txt describes the build; pyproject.toml the package."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError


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
    cmdclass={"build_ext": CMakeBuild},
)

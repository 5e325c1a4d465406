"""Builds the extensions of a copy of the sources whose C++ has a fault, with no CUDA."""

import functools
import os
import shutil

from tests.builds import ROOT, build, run

_CORE_HEADERS = ("core/guard.h", "core/rewind.h")  # they include the rest of the rule and rewind


def rebuild_extensions(copy, mutant):
    if all(edit["path"].startswith("csrc/core/") for edit in mutant.edits):
        _link_with_faulty_core(copy)
        return
    for built in _build_unoptimised(copy):
        shutil.copyfile(built, copy / "pymonitor" / built.name)


def _build_unoptimised(root):
    settings = {"root": root, "env": {"PYMONITOR_CUDA": "0"}}
    options = ("-DCMAKE_CXX_FLAGS=-O0", "-DCMAKE_BUILD_TYPE=None")
    return [build("unoptimised", *options, target=t, **settings) for t in ("_native", "_rule")]


@functools.cache
def _sound_extensions():
    return _build_unoptimised(ROOT)


def _link_with_faulty_core(copy):
    """This spares compiling the bindings, which takes nearly all of a build's time.

    Without optimisation each inline function is a weak symbol, and the linker keeps the first
    definition that it meets. So the fault must be in a function or in a constant that one uses.
    """
    compiler, core = os.environ.get("CXX", "c++"), copy / "core.o"
    flags = ["-std=c++17", "-O0", "-fPIC", "-fkeep-inline-functions", f"-I{copy / 'csrc'}"]
    includes = [word for header in _CORE_HEADERS for word in ("-include", header)]
    run([compiler, *flags, *includes, "-x", "c++", "-c", os.devnull, "-o", core])
    for sound in _sound_extensions():
        folder = sound.parent / "CMakeFiles" / f"{sound.name.partition('.')[0]}.dir"
        objects = [core, *folder.rglob("*.o")]
        run([compiler, "-shared", *objects, "-pthread", "-o", copy / "pymonitor" / sound.name])

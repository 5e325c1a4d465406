"""Checks the wheel that `make wheel` has built. `make test-wheel` runs this file, which a plain
pytest does not collect."""

import re
import sys
import sysconfig
import time
from pathlib import Path

import pytest

from pymonitor import __version__
from tests.builds import ROOT, run, run_tests_against
from tests.install.stand_ins import environment_beside_torch

PYTHON = "{}.{}".format(*sys.version_info)
TAG = "cp" + PYTHON.replace(".", "")
WHEEL = ROOT / f"dist/pymonitor-{__version__}-{TAG}-{TAG}-manylinux_2_28_x86_64.whl"
TOOLS = ROOT / f"build/wheel/python-{PYTHON}/bin"
CUOBJDUMP = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin/cuobjdump")


class Installation:
    def __init__(self, folder):
        self.folder = folder
        python, self.site = environment_beside_torch(folder / "venv")
        self.bin = python.parent
        start = time.monotonic()
        self.run("python", "-m", "pip", "install", "--no-index", f"{WHEEL}[report]")
        self.seconds = time.monotonic() - start

    def run(self, name, *arguments):
        """Outside the checkout, and with no compiler on the path."""
        environment = {"PATH": self.bin, "PYTHONPATH": ""}
        return run([self.bin / name, *arguments], environment, self.folder).stdout

    def module(self, name):
        (path,) = self.site.glob(f"pymonitor/{name}.*.so")
        return path


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("wheel"))


def test_it_installs_in_ten_seconds(installed):
    print(f"installed in {installed.seconds:.1f} s")
    assert installed.seconds < 10


def test_auditwheel_finds_it_fit_for_glibc_2_28():
    shown = " ".join(run([TOOLS / "auditwheel", "show", WHEEL]).stdout.split())
    assert int(re.search(r'platform tag: "manylinux_2_(\d+)_x86_64"', shown)[1]) <= 28


@pytest.mark.parametrize("name", ["_native", "_rule"])
def test_it_needs_only_the_c_and_cxx_libraries(installed, name):
    patchelf, module = TOOLS / "patchelf", installed.module(name)
    needed = re.findall(r"(\S+)\.so", run([patchelf, "--print-needed", module]).stdout)
    system = "libc libm libdl librt libpthread libstdc++ libgcc_s ld-linux-x86-64"
    assert "libc" in needed
    assert set(needed) <= set(system.split())
    assert run([patchelf, "--print-rpath", module]).stdout.strip() == ""


def test_it_has_machine_code_for_each_family_and_ptx(installed):
    module = installed.module("_native")
    listed = run([CUOBJDUMP, "--list-elf", "--list-ptx", module]).stdout
    expected = {f"sm_{number}.cubin" for number in (70, 75, 80, 86, 90, 100, 120)}
    assert set(re.findall(r"sm_\d+\.\w+", listed)) == {*expected, "sm_120.ptx"}


def test_info_shows_cuda_12_and_torchs_threads(installed):
    info = installed.run("pymonitor", "info")
    assert "CUDA 12.9 for sm_70" in info
    assert re.search(r"native kernels, \d+ threads", info)


def test_demo_saves_the_guarded_run(installed):
    assert float(re.search(r"^  guarded +(\S+)$", installed.run("pymonitor", "demo"), re.M)[1]) < 3


def test_cpu_kernels_are_right_under_the_wheels_compiler(installed):
    tests = ["tests/native/test_measure.py", "tests/model/test_weights.py", "-m", "not slow"]
    run_tests_against(installed.module("_native"), *tests)

"""Each way of installing, in an isolated build and from outside the checkout."""

import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from tests.builds import ROOT, run
from tests.install.stand_ins import SETTINGS, environment_beside_torch, program, stand_in_nvcc

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

PIP_INSTALL = [sys.executable, "-m", "pip", "install", "--verbose", "--no-deps", "--target"]
CUDA = {"PYMONITOR_CUDA": "1", "TORCH_CUDA_ARCH_LIST": "8.6+PTX"}
USE = """
import torch, pymonitor._native, pymonitor._rule
print(pymonitor._native.__file__, pymonitor.grad_stats(torch.ones(9)).total_norm.item())
print(getattr(pymonitor._native, "CUDA_ARCHITECTURES", "none"))
"""


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    # These tests are about packaging, and optimising would double their time.
    monkeypatch.setenv("CMAKE_ARGS", "-DCMAKE_CXX_FLAGS_RELEASE=-O0")
    listed = run(["git", "ls-files", "--cached", "--others", "--exclude-standard"]).stdout
    for name in listed.splitlines():
        if (ROOT / name).exists():
            (tmp_path / "checkout" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "checkout" / name)
    return tmp_path / "checkout"


def assert_usable(site, cwd, architectures):
    output = run([sys.executable, "-c", USE], {"PYTHONPATH": str(site)}, cwd).stdout
    path, *results = output.split()
    assert path.startswith(str(site))
    assert results == ["3.0", *architectures.split()]


def foreign_host_compiler(folder):
    """Like conda's, it has a libm of its own, which is of no use to the compiler that links."""
    program(folder / "libm.so", "GROUP(/lib64/not-here.so)")
    system_libm = run(["c++", "-print-file-name=libm.so"]).stdout.strip()
    return program(folder / "g++", f'exec c++ -L{Path(system_libm).parent} -L{folder} "$@"')


def test_wheel_built_from_the_sdist(checkout, tmp_path):
    settings = {**CUDA, "CUDAHOSTCXX": foreign_host_compiler(tmp_path / "host")}
    command = [sys.executable, "-m", "build", "--outdir", tmp_path / "dist", checkout]
    run(command, settings, tmp_path)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "pymonitor/py.typed" in names
    assert all(name.startswith("pymonitor") for name in names)
    run([*PIP_INSTALL, tmp_path / "site", wheel], cwd=tmp_path)
    assert_usable(tmp_path / "site", tmp_path, "sm_86 compute_86")
    # There the sources come first on the path, and have no extension beside them.
    assert_usable(tmp_path / "site", checkout, "sm_86 compute_86")


def test_git_url_builds_without_torch_and_its_advice_adds_the_kernels(checkout, tmp_path):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "--message", "test"]):
        run([*git, *arguments], cwd=checkout)
    python, site = environment_beside_torch(tmp_path / "venv")
    install = [python, "-m", "pip", "install", "--verbose", "--no-deps", f"git+file://{checkout}"]
    old_nvcc = {**SETTINGS, "CUDACXX": stand_in_nvcc(tmp_path, "11.5")}
    output = run(install, old_nvcc, tmp_path).stdout
    installed = " ".join(line for line in output.splitlines() if "Successfully installed" in line)
    assert "pybind11-" in installed
    assert "torch-" not in installed
    assert_usable(site, tmp_path, "none")

    info = run([python, "-m", "pymonitor", "info"], SETTINGS, tmp_path).stdout
    cure = re.search(r"is of CUDA 11\.5.*Unset CUDACXX.*run `(.*)`", info)[1]
    run(["sh", "-c", cure], {**SETTINGS, **CUDA, "PYMONITOR_CUDA": ""}, tmp_path)
    assert_usable(site, tmp_path, "sm_86 compute_86")


def test_missing_compiler_says_what_to_install(checkout, tmp_path):
    command = [*PIP_INSTALL, tmp_path / "site", "--no-build-isolation", checkout]
    result = run(command, {"CXX": "no-such-compiler"}, cwd=tmp_path, check=False)
    assert result.returncode != 0
    assert "apt install g++" in result.stdout


def test_offline_without_isolation(checkout, tmp_path):
    command = [*PIP_INSTALL, tmp_path / "site", "--no-index", "--no-build-isolation", checkout]
    run(command, {"PYMONITOR_CUDA": "0"}, tmp_path)
    assert_usable(tmp_path / "site", tmp_path, "none")

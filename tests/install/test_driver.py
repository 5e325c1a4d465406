"""What the build makes of the machine's driver and cards, which a mock libcuda plays."""

import os
import sys
from pathlib import Path

import pytest

from tests.builds import run
from tests.install.stand_ins import SETTINGS, run_cuda_cmake, stand_in_nvcc

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the mock is an ELF library")

ANYWHERE = "75-real;80-real;90-real;100-real;120-real;75-virtual"
SETUP = """
import runpy, setuptools
setuptools.setup = lambda setup_requires, **others: print("fetches:", *setup_requires)
runpy.run_path("setup.py")
"""


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """Gives the environment of a machine with this driver and these cards."""
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("mock_libcuda.cpp")
    run([os.environ.get("CXX", "c++"), "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"])
    search_path = f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")
    return lambda driver, cards, **settings: {
        **SETTINGS,
        "CXX": "",
        **{"LD_LIBRARY_PATH": search_path, "MOCK_DRIVER": driver, "MOCK_CARDS": cards},
        **settings,
    }


def configure(folder, toolkit, environment):
    nvcc = stand_in_nvcc(folder, toolkit)
    return run_cuda_cmake(folder, {**environment, "CUDACXX": nvcc}, "${architectures}")


@pytest.mark.parametrize(
    ("driver", "cards", "toolkit", "requested", "built"),
    [
        (13000, "90 86 90", "13.0", "", "86-real;90-real;90-virtual"),
        (13000, "90", "13.0", "8.0", "80-real"),
        (12040, "70", "11.8", "", "70-real;70-virtual"),
        (13000, "", "13.0", "", ANYWHERE),
        (0, "90", "13.0", "", ANYWHERE),
    ],
)
def test_toolkit_that_suits_builds_quietly(
    tmp_path, machine, driver, cards, toolkit, requested, built
):
    environment = machine(driver, cards, TORCH_CUDA_ARCH_LIST=requested)
    assert configure(tmp_path, toolkit, environment) == (0, f"builds {built}")


@pytest.mark.parametrize(
    ("driver", "cards", "toolkit", "fault", "cure"),
    [
        (12040, "80", "13.0", "too new for this driver", "Install the CUDA 12.4 toolkit"),
        (11040, "80", "13.0", "which runs CUDA 11.4", "Install the CUDA 11.8 toolkit"),
        (12070, "80", "13.0", "which runs CUDA 12.7", "Install the CUDA 12.6 toolkit"),
        (10020, "75", "11.8", "too new", "Update the driver, install the CUDA 11.8 toolkit"),
        (13000, "70 80", "13.0", "for this sm_70 card", "Install the CUDA 12.9 toolkit"),
        (12080, "120", "11.8", "for this sm_120 card", "Install the CUDA 12.8 toolkit"),
        (12040, "61", "11.8", "not sm_61", "need a card of sm_70 or newer"),
    ],
)
def test_toolkit_that_does_not_suit_gets_one_warning_with_the_cure(
    tmp_path, machine, driver, cards, toolkit, fault, cure
):
    status, output = configure(tmp_path, toolkit, machine(driver, cards))
    assert (status, output.count("CMake Warning"), output.count(" builds ")) == (0, 1, 1)
    assert fault in output
    assert cure in output


@pytest.mark.parametrize(("choice", "expected_status"), [("", 0), ("1", 1)])
def test_old_driver_with_no_nvcc_is_told_which_toolkit(tmp_path, machine, choice, expected_status):
    environment = machine(12020, "80", PYMONITOR_CUDA=choice, PATH=tmp_path)
    status, output = run_cuda_cmake(tmp_path, environment, "")
    assert status == expected_status
    assert "Install the CUDA 12.2 toolkit" in output


@pytest.mark.parametrize(
    ("driver", "cards", "settings", "is_fetched"),
    [
        (13010, "90", {}, True),
        (13010, "90", {"PYMONITOR_CUDA": "0"}, False),
        (13000, "70", {}, False),
        (12080, "90", {}, False),
        (12080, "90", {"PYMONITOR_CUDA": "1"}, False),
        (12080, "90", {"PYMONITOR_CUDA": "1", "TORCH_CUDA_ARCH_LIST": "9.0"}, True),
        (0, "", {}, False),
        (0, "", {"PYMONITOR_CUDA": "1"}, True),
    ],
)
@pytest.mark.parametrize("installed", [None, "11.5"])
def test_nvcc_is_fetched_only_if_its_code_can_run(
    tmp_path, machine, installed, driver, cards, settings, is_fetched
):
    if installed:
        stand_in_nvcc(tmp_path, installed)
    # With no compiler on the path, no toolkit of this machine's own can work.
    environment = machine(driver, cards, PATH=tmp_path, **settings)
    output = run([sys.executable, "-c", SETUP], environment).stdout
    assert ("fetches: cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]==13.4.*" in output) == is_fetched


def test_setup_tries_the_host_compiler_that_cmake_is_given(tmp_path, machine):
    stand_in_nvcc(tmp_path, "13.0", accepts="my-g++")
    for arguments, is_fetched in (("", True), ("-DCMAKE_CUDA_HOST_COMPILER=my-g++", False)):
        environment = machine(13000, "90", PATH=tmp_path, CMAKE_ARGS=arguments)
        output = run([sys.executable, "-c", SETUP], environment).stdout
        assert ("cuda-toolkit" in output) == is_fetched

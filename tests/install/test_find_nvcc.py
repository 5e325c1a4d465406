"""Which nvcc and host compiler a build takes, and what it says when there is none."""

import json
import platform
import sys

import pytest

from tests.builds import ROOT, run
from tests.install.stand_ins import SETTINGS, program, run_cuda_cmake, stand_in_nvcc

ASK = """
import json, sys
folder, driver, present = json.loads(sys.argv[1])
sys.path[:] = [path for path in sys.path if "-packages" not in path] + ["cmake", f"{folder}/site"]
import cards, find_nvcc, toolkits
sys.prefix, toolkits.SYSTEM_FOLDERS = f"{folder}/prefix", [f"{folder}/system"]
machine, settings = cards.Machine(driver and tuple(driver), present), find_nvcc.read_settings([])
answer = find_nvcc.answer_for_cmake(machine, settings)
print(json.dumps({**answer, "fetches": find_nvcc.needs_pypi(machine, settings)}))
"""
PYPI = "site/nvidia/cu13/bin"
RSQRT = "mathcalls.h(206): error: exception specification is incompatible with that of rsqrt"


@pytest.fixture
def ask(tmp_path):
    """On a machine that holds only what is in tmp_path, and has first and second on its path."""

    def answer(driver=(13, 0), cards=(90,), **settings):
        environment = {**SETTINGS, "CUDA_HOME": "", "CUDA_PATH": "", "CXX": "", **settings}
        environment["PATH"] = f"{tmp_path}/first:{tmp_path}/second"
        command = [sys.executable, "-B", "-c", ASK, json.dumps([str(tmp_path), driver, cards])]
        return json.loads(run(command, environment, ROOT).stdout.replace(f"{tmp_path}/", ""))

    return answer


@pytest.mark.parametrize(
    "place", ["second", "prefix/bin", "system/cuda/bin", "system/cuda-13.0/bin", PYPI]
)
def test_old_nvcc_on_the_path_does_not_hide_a_usable_one(tmp_path, ask, place):
    stand_in_nvcc(tmp_path / "first", "11.5")
    stand_in_nvcc(tmp_path / place, "13.0")
    answer = ask()
    assert (answer["nvcc"], answer["problem"], answer["fetches"]) == (f"{place}/nvcc", "", False)


def test_of_equal_toolkits_the_one_that_the_user_means_is_taken(tmp_path, ask):
    places = ["home/bin", "first", "system/cuda/bin", "system/cuda-12.10/bin"]
    places += ["system/cuda-12.9/bin", PYPI]
    for nvcc in [stand_in_nvcc(tmp_path / place, "12.9") for place in places]:
        assert tmp_path / ask(CUDA_HOME=tmp_path / "home")["nvcc"] == nvcc
        nvcc.unlink()


@pytest.mark.parametrize(
    ("first", "machine"),
    [
        ("13.0", {"driver": (12, 4)}),
        ("13.0", {"cards": [70, 80]}),
        ("12.4", {"cards": [120]}),
        ("12.4", {"driver": None, "cards": [], "TORCH_CUDA_ARCH_LIST": "6.1 8.0 12.0+PTX"}),
    ],
)
def test_toolkit_that_serves_the_machine_is_preferred(tmp_path, ask, first, machine):
    stand_in_nvcc(tmp_path / "first", first)
    stand_in_nvcc(tmp_path / "second", "12.9")
    assert ask(**machine)["nvcc"] == "second/nvcc"


@pytest.mark.parametrize(("capability", "is_fetched"), [(90, False), (120, True)])
def test_pypi_is_asked_only_for_machine_code_that_is_lacking(tmp_path, ask, capability, is_fetched):
    stand_in_nvcc(tmp_path / "first", "12.4")
    assert ask(cards=[capability])["fetches"] == is_fetched


def test_nvcc_that_fails_its_trial_gives_way_to_the_next(tmp_path, ask):
    stand_in_nvcc(tmp_path / "first", "13.0", accepts="nothing", complaint=RSQRT)
    assert ask()["fetches"]
    stand_in_nvcc(tmp_path / PYPI, "13.4")
    assert ask()["nvcc"] == f"{PYPI}/nvcc"


def test_runtime_in_lib_is_found(tmp_path, ask):
    stand_in_nvcc(tmp_path / PYPI, "13.0", accepts="-L*/cu13/lib")
    program(tmp_path / "site/nvidia/cu13/lib/libcudart_static.a")
    assert ask()["library_options"] == "-Lsite/nvidia/cu13/lib"


def test_newest_host_compiler_that_nvcc_accepts_is_taken(tmp_path, ask):
    stand_in_nvcc(tmp_path / "first", "12.4", accepts="g++-[19][!45]")
    for name in ("g++", "g++-9", "g++-12", "g++-13", "g++-14", "g++-15"):
        program(tmp_path / "second" / name)
    assert ask()["host"] == "second/g++-13"


def test_host_compiler_that_conda_puts_beside_nvcc_is_found(tmp_path, ask):
    nvcc = stand_in_nvcc(tmp_path / "conda/bin", "12.4", accepts="gnu-g++")
    host = program(nvcc.with_name(f"{platform.machine()}-conda-linux-gnu-g++"))
    assert tmp_path / ask(CUDACXX=nvcc)["host"] == host


@pytest.mark.parametrize(
    ("variables", "options", "host"),
    [
        ({"CUDAHOSTCXX": "my-g++"}, [], "my-g++"),
        ({}, ["-DCMAKE_CUDA_HOST_COMPILER=my-g++"], "my-g++"),
        ({"CUDAHOSTCXX": "my-g++"}, ["-DCMAKE_CUDA_HOST_COMPILER=other"], "my-g++"),
        ({"CXX": "my-g++"}, [], "my-g++"),
        ({"CUDAFLAGS": "-ccbin my-g++"}, [], ""),
        ({}, ["-DCMAKE_CUDA_FLAGS=-ccbin my-g++"], ""),
    ],
)
def test_trial_and_cmake_use_the_same_host_compiler(tmp_path, variables, options, host):
    nvcc = stand_in_nvcc(tmp_path / "cuda", "12.4", accepts="-ccbin*my-g++")
    program(tmp_path / "my-g++")
    environment = {**SETTINGS, "PATH": tmp_path, **variables}
    shown = "${CMAKE_CUDA_COMPILER} with (${CMAKE_CUDA_HOST_COMPILER})"
    options = [f"-DCMAKE_CUDA_COMPILER={nvcc}", *options]
    _, output = run_cuda_cmake(tmp_path, environment, shown, *options)
    assert output.endswith(f"builds {nvcc} with ({host and tmp_path / host})")


@pytest.mark.parametrize(
    ("nvcc", "machine", "cause", "cure"),
    [
        ((), {"PYMONITOR_CUDA": "0"}, "PYMONITOR_CUDA was 0", "To add the kernels"),
        ((), {"driver": None, "cards": []}, "there was no NVIDIA driver", "To take one"),
        (("11.5",), {}, "the build was not isolated", "To take one"),
        ((), {"driver": (12, 2)}, "nvcc was not found", "cuda-nvcc=12.2`"),
        (("11.5",), {"driver": (12, 2)}, "first/nvcc is of CUDA 11.5", "CUDA 12.2 toolkit"),
        ((), {"cards": [70]}, "no machine code for this sm_70", "CUDA 12.9 toolkit"),
        (("12.4",), {"CUDACXX": "/nowhere"}, "/nowhere does not run", "Unset CUDACXX"),
        (("12.4", "none"), {"driver": (12, 4)}, "takes no g++ after 13", "Install g++-13, or"),
        (
            ("12.4", "none"),
            {"driver": (12, 4), "CUDAHOSTCXX": "g++-15"},
            "CUDAHOSTCXX is g++-15",
            "Install g++-13 and set CUDAHOSTCXX",
        ),
        (("12.4", "none", RSQRT), {"driver": (12, 4)}, f"({RSQRT})", "cuda-nvcc=12.4`"),
        (("13.4", "none", RSQRT), {}, f"({RSQRT})", "CUDA 13.0 toolkit"),
        (("13.0",), {"cards": [70]}, "no machine code for this sm_70", "CUDA 12.9 toolkit"),
    ],
)
def test_problem_is_recorded_with_its_cure(tmp_path, ask, nvcc, machine, cause, cure):
    if nvcc:
        stand_in_nvcc(tmp_path / "first", *nvcc)
    causes, advice = ask(**machine)["problem"].split(". ")
    assert cause in causes
    assert cure in advice
    assert advice.endswith("{build again}")


def test_card_that_is_too_old_is_offered_no_cure(ask):
    assert ask(cards=[61])["problem"] == "the kernels need a card of sm_70 or newer, not sm_61"

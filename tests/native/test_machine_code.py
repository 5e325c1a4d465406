"""What nvcc made of the kernels.

PyPI's nvdisasm cannot read code for sm_70, so that is not checked.
"""

import os
import re
import sysconfig

import pytest

from pymonitor import _native
from tests.builds import ROOT, run

TOOLS = f"{sysconfig.get_path('purelib')}/nvidia/cu13/bin"
pytestmark = pytest.mark.skipif(not _native.CUDA_VERSION, reason="built without nvcc")


@pytest.fixture(scope="module", params=["one", pytest.param("all", marks=pytest.mark.slow)])
def architectures(request):
    built = re.findall(r"sm_\d+", _native.CUDA_ARCHITECTURES)
    return built if request.param == "all" else built[:1]


def dump(what, architectures):
    only = ["-arch", *architectures] if len(architectures) == 1 else []
    path = f"{TOOLS}{os.pathsep}{os.environ['PATH']}"
    return run(["cuobjdump", what, *only, _native.__file__], {"PATH": path}).stdout


@pytest.fixture(scope="module")
def kernels(architectures):
    """(architecture, kernel) to instructions."""
    listing = dump("--dump-sass", architectures)
    found = {}
    for code in listing.split("code for ")[1:]:
        for function in code.split("Function : ")[1:]:
            instructions = re.findall(r"\*/\s+(?:@!?U?P\d+ )?([A-Z][\w.]+)", function)
            instructions += re.findall(r"\bSR_\w+", function)  # the special registers that it reads
            found[code.split()[0], function.split()[0]] = instructions
    assert {architecture for architecture, _ in found} == set(architectures)
    return found


def named(kernels, name):
    """One kernel's instructions for each architecture."""
    found = {arch: code for (arch, kernel), code in kernels.items() if name in kernel}
    assert set(found) == {architecture for architecture, _ in kernels}
    return found.values()


def test_gradients_are_read_with_128_bit_loads(kernels):
    for code in named(kernels, "measure_chunks"):
        wide_loads = [op for op in code if op.startswith("LDG") and ".128" in op]
        assert len(wide_loads) >= 4 * 4, "four in flight for each of the four formats"


def test_nothing_spills_and_nothing_is_atomic(kernels):
    assert len({kernel for _, kernel in kernels}) >= 8
    for name, code in kernels.items():
        assert not {op.split(".")[0] for op in code} & {"STL", "LDL", "ATOM", "ATOMG", "RED"}, name


def test_tiny_values_are_not_flushed_to_zero(kernels):
    for code in named(kernels, "measure_chunks"):
        assert {op for op in code if op.startswith(("FFMA", "FMUL")) and "FTZ" in op} == set()
        assert "FFMA" in code


@pytest.mark.parametrize("kernel", ["judge_step", "write_late_record"])
def test_records_are_published_behind_a_system_wide_fence(kernels, kernel):
    for code in named(kernels, kernel):
        assert "MEMBAR.SC.SYS" in code
        assert any(op.startswith("ST") and "STRONG.SYS" in op for op in code)
        assert any(op.startswith("LD") and "STRONG.SYS" in op for op in code)


def test_steps_are_timed_in_nanoseconds_and_not_in_cycles(kernels):
    for code in named(kernels, "judge_step"):
        assert "SR_GLOBALTIMERLO" in code


def test_clipping_moves_128_bits_at_a_time(kernels):
    for code in named(kernels, "scale_chunks"):
        for access in ("LD", "ST"):
            assert sum(op.startswith(access) and ".128" in op for op in code) >= 4 * 4


def test_every_kernel_allows_the_block_that_it_is_launched_with(architectures, kernels):
    threads = re.search(r"kThreads = (\d+)", (ROOT / "csrc/cuda/launch.cuh").read_text())[1]
    bounds = re.findall(
        r"EIATTR_MAX_THREADS\s.*\s+Value:\s+(\w+)", dump("--dump-elf", architectures)
    )
    assert [int(bound, 16) for bound in bounds] == [int(threads)] * len(kernels)

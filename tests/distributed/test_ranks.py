"""The files that run on every rank at once, under real gloo processes."""

import pytest

from pymonitor import _native
from pymonitor.backends import decoding
from tests.builds import build
from tests.distributed.launch import torchrun

pytestmark = pytest.mark.timeout(600)
PYTEST = ["-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", "--timeout=100"]


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_on_the_host(ranks, tmp_path):
    output = torchrun(ranks, *PYTEST, "tests/distributed/on_each_rank.py", env={"SHARED": tmp_path})
    assert output.count(" passed") == ranks


def test_freeing_a_model_is_left_to_the_programs_thread():
    assert torchrun(2, *PYTEST, "tests/distributed/freeing.py").count("2 passed") == 2


@pytest.mark.slow
def test_on_emulated_devices():
    extension = build("emulated", "-DPYMONITOR_EMULATE=ON")
    output = torchrun(2, *PYTEST, f"--extension={extension}", "tests/distributed/on_each_card.py")
    assert output.count(" passed") == 2


@pytest.mark.parametrize(("ranks", "size"), [(8, 48_112), (1024, 48_568), (16_384, 55_672)])
def test_message_for_1000_tensors_has_the_documented_size(ranks, size):
    assert 8 * _native.message_words(1000, 0, ranks) == size


def test_masks_name_ranks_beyond_the_first_word():
    masks = [0.0] * _native.mask_words(120)
    masks[0], masks[2] = 2.0**51, 2.0**15 + 1
    assert decoding._ranks_at_fault("nonfinite_loss", masks, range(120)) == (51, 104, 119)

import pytest

from tests.distributed.launch import torchrun
from tests.distributed.test_ranks import PYTEST


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_under_real_processes():
    assert torchrun(2, *PYTEST, "tests/rewind/on_each_rank.py").count(" passed") == 2

import pytest

from tests.builds import ROOT
from tests.distributed.launch import torchrun

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


def test_each_rank_names_the_bad_samples_that_it_drew(tmp_path):
    script = ROOT / "tests/integrations/on_each_rank.py"
    on_cpu = {"ACCELERATE_USE_CPU": "1", "CUDA_VISIBLE_DEVICES": ""}
    assert torchrun(2, script, cwd=tmp_path, env=on_cpu).count("all named") == 2

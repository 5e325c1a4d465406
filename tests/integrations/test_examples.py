"""Every example, as a user runs it."""

import sys

import pytest

from tests.builds import ROOT, run
from tests.distributed.launch import torchrun
from tests.support import read_lines, read_steps

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]
EXAMPLES = ROOT / "examples"
ON_CPU = {"ACCELERATE_USE_CPU": "1", "CUDA_VISIBLE_DEVICES": ""}


def skipped_in(folder):
    return [line for line in read_steps(folder) if line["action"] == "skip"]


def test_mixed_precision_resumes(tmp_path):
    for _ in range(2):
        run([sys.executable, EXAMPLES / "mixed_precision.py"], cwd=tmp_path)
    assert [line["step"] for line in read_steps(tmp_path / "runs/amp")] == list(range(100))
    assert {"event": "resume", "from_step": 50} in read_lines(tmp_path / "runs/amp")
    assert {line["reason"] for line in skipped_in(tmp_path / "runs/amp")} <= {"overflow"}


def test_gan_keeps_two_histories(tmp_path):
    run([sys.executable, EXAMPLES / "gan.py"], cwd=tmp_path)
    assert [line["step"] for line in skipped_in(tmp_path / "runs/gan/critic")] == [20]
    assert len(read_steps(tmp_path / "runs/gan/generator")) == 50
    assert skipped_in(tmp_path / "runs/gan/generator") == []


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_many_ranks(tmp_path, layout):
    torchrun(2, EXAMPLES / "many_ranks.py", layout, cwd=tmp_path, env=ON_CPU)
    assert [(s["step"], s["ranks"]) for s in skipped_in(tmp_path / "runs/ranks")] == [(20, [1])]


@pytest.mark.parametrize(
    ("example", "folder", "steps"),
    [
        ("accelerate", "accel", 25),
        ("lightning", "lightning", 25),
        ("transformers", "transformers", 12),
    ],
)
def test_ranks_under_a_trainer_skip_together_and_write_one_log(tmp_path, example, folder, steps):
    output = torchrun(2, EXAMPLES / f"with_{example}.py", cwd=tmp_path, env=ON_CPU)
    assert output.count("'skipped': 1,") == 2
    assert len(skipped_in(tmp_path / "runs" / folder)) == 1
    assert len(read_steps(tmp_path / "runs" / folder)) == steps
    assert len(list(tmp_path.rglob("steps.jsonl"))) == 1

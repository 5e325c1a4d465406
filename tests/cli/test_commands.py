import json
import math
import re
import sys

import pytest
import torch

from pymonitor import _native
from pymonitor.cli import bench_timing, main
from pymonitor.cli.bench_cases import CASES
from tests.builds import run
from tests.support import read_events, read_steps


def test_demo_loses_the_plain_run_and_saves_the_guarded_one(tmp_path, capsys):
    (tmp_path / "report.html").write_text("my own")
    assert main(["demo", "--steps", "100", "--log-dir", str(tmp_path)]) == 0
    assert (tmp_path / "report.html").read_text() == "my own"
    output = capsys.readouterr().out
    losses = dict(re.findall(r"^  (plain|guarded) +(\S+)$", output, re.MULTILINE))
    assert math.isnan(float(losses["plain"]))
    assert float(losses["guarded"]) < 3
    assert "injected" in output
    assert "WARNING nonfinite at step 62" in output
    assert "bad_samples" in (tmp_path / "pymonitor-report.html").read_text()
    assert f"tensorboard --logdir {tmp_path}" in output
    steps = read_steps(tmp_path / "guarded")
    skipped = [line["step"] for line in steps if line["action"] == "skip"]
    assert [step for step in skipped if not 72 <= step < 76] == [62, 83]
    assert re.search(r"WARNING rewind at step 7\d\n.* head.weight ", output)
    assert "nonfinite at step 72" not in output
    assert steps[25]["reason"] == "grad_spike"
    for name in ("plain", "guarded"):
        assert len(read_events(tmp_path / name)["pymonitor/loss"]) == 100


def test_info_runs_as_a_module():
    output = run([sys.executable, "-m", "pymonitor", "info"]).stdout
    assert torch.__version__ in output
    assert _native.instruction_sets()[0] in output


def test_bench_reports_every_peer_as_a_table_or_json(capsys, monkeypatch):
    monkeypatch.setattr(bench_timing, "_SECONDS_A_SAMPLE", 0.002)
    main(["bench", "--case", "mlp", "--rounds", "3", "--json"])
    results = json.loads(capsys.readouterr().out)["results"]
    main(["bench", "--case", "mlp", "--rounds", "2"])
    table = capsys.readouterr().out
    assert {"Python loop", "_foreach_norm", "clip_grad_norm_ + step"} < {r["peer"] for r in results}
    for result in results:
        assert 0 < result["ratio"]["low"] <= result["ratio"]["median"] <= result["ratio"]["high"]
        assert result["peer"] in table


@pytest.mark.parametrize("command", ["demo", "bench"])
def test_missing_card_is_named_before_any_work(command, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(SystemExit, match="2"):
        main([command, "--device", "cuda:1"])
    assert "torch sees only cpu, cuda:0" in capsys.readouterr().err


def test_bench_has_the_shapes_of_gpt2():
    assert len(CASES["gpt2-fp32"].shapes) == 148
    assert CASES["gpt2-fp32"].bytes == 4 * 124_439_808


@pytest.mark.parametrize("arguments", [[], ["bench", "--rounds", "1"], ["demo", "--steps", "x"]])
def test_bad_arguments_get_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: pymonitor" in capsys.readouterr().err

"""The commands with `--device cuda`. On a card, `make test-gpu` runs them at full size."""

import json
import re

import pytest

from pymonitor.cli import bench_cases, bench_overhead, bench_timing, demo, main
from tests.support import read_steps

pytestmark = pytest.mark.emulator_only


@pytest.mark.slow
def test_demo(card, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(demo, "can_draw_pages", lambda: False)
    assert main(["demo", "--device", "cuda", "--steps", "40", "--log-dir", str(tmp_path)]) == 0
    losses = dict(re.findall(r"^  (plain|guarded) +(\S+)$", capsys.readouterr().out, re.M))
    assert losses["plain"] == "nan"
    assert float(losses["guarded"]) < 3.5
    actions = {line["step"]: line["action"] for line in read_steps(tmp_path / "guarded")}
    touched = {step for step, action in actions.items() if action != "apply"}
    assert {10, 25, 29, 33} <= touched <= {10, 25, *range(29, 37)}  # the bit flips at step 29
    assert len(card.emulator.kernels) > 4 * 40


@pytest.mark.slow
def test_bench(card, capsys, monkeypatch):
    def count_our_launches(contender, device):
        before = len(card.emulator.kernels)
        bench_timing.finish(contender(1))
        return len(card.emulator.kernels) - before

    monkeypatch.setattr(bench_timing, "_SECONDS_A_SAMPLE", 0.002)
    monkeypatch.setattr(bench_overhead, "count_launches", count_our_launches)
    monkeypatch.setitem(bench_cases.CASES, "gpt2-fp32", bench_cases.CASES["mlp"])
    assert main(["bench", "--device", "cuda", "--case", "gpt2-fp32", "--rounds=2", "--json"]) == 0
    output = json.loads(capsys.readouterr().out)
    overheads = {(row["benchmark"], row["contender"]): row for row in output["overheads"]}
    assert {name for (_, name), row in overheads.items() if row["syncs"]} == {"Python loop"}
    for benchmark in ("step", "clipped step"):
        # The guard's four, and two for the sample of the weights that a run's folder records.
        assert overheads[benchmark, "pymonitor"]["launches"] == 4 + 2
    assert len(output["bandwidths"]) == 1
    assert len(output["targets"]) == 3

"""A user's first hour, from the data to the report. `make test-gpu` runs it on a card."""

import math
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pymonitor import MonitoredOptimizer, Policy, diagnose, track
from tests.builds import ROOT, run
from tests.support import codes, only

PROGRAM = """
import sys, torch
torch.manual_seed(0)
device = torch.device(sys.argv[1])
inputs = torch.rand(640, 8) + 0.1
inputs[417] = 0
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.to(device).parameters(), 0.01, fused=True)
for x in torch.utils.data.DataLoader(inputs, 16, pin_memory=device.type == "cuda"):
    x = x.to(device, non_blocking=True)
    x = x / x.norm(dim=1, keepdim=True)
    optimizer.zero_grad()
    (model(x) - x[:, :1]).square().mean().backward()
    optimizer.step()
print("finite:", all(p.isfinite().all() for p in model.parameters()))
"""
GUILTY_LINE = PROGRAM.splitlines().index("    x = x / x.norm(dim=1, keepdim=True)") + 1


@pytest.mark.parametrize("guards", [False, True])
def test_unchanged_program_is_traced_to_its_line(device, tmp_path, guards):
    (script := tmp_path / "train.py").write_text(PROGRAM)
    options = ["--trace", "--log-dir", tmp_path / "run", *(["--guard"] if guards else [])]
    output = run(
        [sys.executable, "-m", "pymonitor", "run", *options, script, device], cwd=ROOT
    ).stdout
    assert f"finite: {guards}" in output
    assert "pymonitor run:" not in output
    assert "waits" not in output
    finding = only(findings := diagnose(tmp_path / "run"), "nonfinite")
    assert (finding.step, finding.evidence["op"], finding.evidence["line"]) == (
        26,
        "div",
        GUILTY_LINE,
    )
    assert ("dead_run" in codes(findings)) == (not guards)


@pytest.mark.on_both_threads
def test_wrapper_names_a_bad_sample_and_rewinds_broken_weights(device, tmp_path):
    inputs = torch.randn(32 * 160, 4)
    data = TensorDataset(inputs, inputs.sum(1, keepdim=True) + 0.3 * torch.randn(len(inputs), 1))
    inputs[417, 2] = math.nan
    model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1))
    inner, policy = (
        torch.optim.AdamW(model.to(device).parameters(), 0.02),
        Policy(on_divergence="rewind"),
    )
    loader = DataLoader(data, 32, pin_memory=device.type == "cuda")
    with MonitoredOptimizer(inner, model, policy=policy, log_dir=tmp_path) as optimizer:
        for step, batch in enumerate(track(loader, optimizer, progress=False)):
            x, y = (tensor.to(device, non_blocking=True) for tensor in batch)
            if step == 90:
                model[0].weight.data[0, 0] = math.nan
            (loss := (model(x) - y).square().mean()).backward()
            optimizer.step(loss=loss)
            optimizer.zero_grad()
    assert optimizer.sync_free
    assert optimizer.summary()["rewinds"] == 1
    assert (model.eval()(x) - y).square().mean() < 1  # from 4, and the noise gives 0.09
    assert only(diagnose(tmp_path), "bad_samples").evidence["indices"] == [417]

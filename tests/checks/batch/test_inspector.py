"""The inspector runs the checks that are not muted, and serves the curve's checks in any case."""

import math

import pytest
from torch.utils.data import TensorDataset

from pymonitor.diagnosis import registry
from tests.checks.batch.regression import fit, pairs, shuffled
from tests.support import codes, only

CODES = ("bad_samples", "flaky_loader", "repeated_data", "unnormalized_input")


@pytest.mark.parametrize("muted", CODES)
def test_muted_check_is_not_imported(monkeypatch, muted):
    imported, module_of = set(), registry.module_of
    monkeypatch.setattr(registry, "module_of", lambda *at: imported.add(at) or module_of(*at))
    fit(shuffled(TensorDataset(*pairs(20))), mute=muted).close()
    assert {code for code in CODES if ("batch", code) in imported} == {*CODES} - {muted}


def test_input_is_still_named_when_bad_samples_is_muted():
    inputs, targets = pairs(100)
    inputs[17, 3] = math.nan
    findings = fit(shuffled(TensorDataset(inputs, targets)), mute="bad_samples").findings()
    assert "bad_samples" not in codes(findings)
    assert only(findings, "nonfinite").evidence["input"] == "batch[0]"

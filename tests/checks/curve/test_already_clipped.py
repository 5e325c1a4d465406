import math

import numpy as np
import pytest
from torch import nn
from torch.utils.data import TensorDataset

from tests.checks.batch.regression import fit, pairs, shuffled
from tests.checks.curve.curves import (
    STEPS,
    findings_for,
    healthy,
    noise,
)
from tests.support import codes, only


def test_norms_pinned_at_a_ceiling():
    norms = np.exp(noise(0.5))
    assert findings_for(healthy(), True, grad_norm=norms) == []
    pinned = np.minimum(norms, 1.25) * (1 + noise(1e-7))
    assert (
        only(findings_for(healthy(), True, grad_norm=pinned), "already_clipped").evidence["ceiling"]
        == 1.25
    )


@pytest.mark.parametrize("norms", [np.ones(1000), np.full(1000, math.sqrt(2)), STEPS % 2])
def test_norm_that_is_steady_by_nature_is_not_said_to_be_clipped(norms):
    findings = findings_for(healthy(), True, grad_norm=norms * (1 + noise(1e-7)))
    assert codes(findings, at_least="warning") == []


def test_program_that_clips_its_own_gradients():
    def clip(model):
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)

    findings = fit(shuffled(TensorDataset(*pairs())), 2, clip).findings()
    assert only(findings, "already_clipped").severity == "warning"


def test_ceiling_is_seen_through_the_rounding_of_bfloat16():
    norms = np.minimum(3 * np.exp(noise(0.5)), 1) * (1 + noise(0.003, seed=1))
    finding = only(findings_for(healthy(), True, grad_norm=norms), "already_clipped")
    assert (finding.severity, finding.evidence["ceiling"]) == ("warning", 1)

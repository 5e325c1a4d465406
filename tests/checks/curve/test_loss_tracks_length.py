import numpy as np

from tests.checks.curve.curves import findings_for, healthy, noise
from tests.support import only


def test_spikes_that_follow_the_length_are_harmless_but_do_not_hide_a_real_one():
    tokens = np.exp(5 + noise(0.8, seed=1)).round()
    loss = healthy() * tokens
    assert [(f.code, f.severity) for f in findings_for(loss, tokens=tokens)] == [
        ("loss_tracks_length", "info")
    ]
    loss[700] *= 10
    assert only(findings_for(loss, tokens=tokens), "loss_spike").step == 700
    assert findings_for(healthy(), tokens=tokens) == []

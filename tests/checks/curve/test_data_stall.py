import time

import numpy as np
import pytest

from tests.checks.batch.regression import fit, pairs
from tests.checks.curve.curves import (
    STEPS,
    findings_for,
    healthy,
)
from tests.support import codes, only


@pytest.mark.parametrize(("wait", "expected"), [(0.001, []), (0.03, ["info"]), (0.06, ["warning"])])
def test_data_stall(wait, expected):
    columns = {"seconds": np.full(1000, 0.1), "wait": np.full(1000, wait), "epoch": STEPS * 0}
    assert [f.severity for f in findings_for(healthy(), **columns)] == expected


def test_slow_loader():
    def slowly():
        for _ in range(15):
            time.sleep(0.02)
            yield pairs()

    assert "data_stall" in codes(fit(slowly()).findings())


def test_long_waits_at_the_start_of_each_epoch_ask_for_persistent_workers():
    waits = 2.0 * (STEPS % 100 == 0)
    findings = findings_for(healthy(), seconds=waits + 0.01, wait=waits, epoch=STEPS // 100)
    assert "persistent_workers=True" in only(findings, "data_stall").message

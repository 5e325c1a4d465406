import pytest
import torch

from tests.checks.batch.regression import fit, pairs
from tests.support import codes


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_detection_left_on():
    with torch.autograd.detect_anomaly():
        assert codes(fit([pairs()]).findings()) == ["anomaly_mode"]

import math
import random

import pytest
import torch
from torch.utils.data import Dataset, get_worker_info

from tests.checks.batch.regression import fit, shuffled
from tests.support import only

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker processes|fork)")


class Flaky(Dataset):
    def __init__(self):
        self.reads = 0

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.reads += 1
        is_bad = index == 9 or (index == 42 and get_worker_info())
        return torch.rand(16) + (math.nan if is_bad else random.random()), torch.zeros(1)


def test_flaky_loader_is_told_from_corrupt_data_only_on_request():
    dataset = Flaky()
    optimizer = fit(shuffled(dataset, num_workers=2))
    assert only(optimizer.findings(), "bad_samples").evidence["indices"] == [9, 42]
    assert dataset.reads == 0
    before = torch.get_rng_state().tolist(), random.getstate()
    findings = optimizer.findings(reread=True)
    assert only(findings, "flaky_loader").evidence["indices"] == [42]
    assert only(findings, "bad_samples").evidence["indices"] == [9]
    assert (torch.get_rng_state().tolist(), random.getstate()) == before

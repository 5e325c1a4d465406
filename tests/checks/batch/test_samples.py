"""A row is taken for a sample only if that is certain."""

import pytest
from torch.utils.data import default_collate

from pymonitor.capture.batches import Batch, Source
from pymonitor.checks.batch.helpers.samples import sample_in_row


@pytest.mark.parametrize(
    ("drawn", "keeps_order", "rows", "place", "expected"),
    [
        ([7, 8, 9], True, 3, None, 8),
        ([7, 8, 9], False, 3, None, None),
        ([7, 8, 9], False, 3, 2, 9),
        ([7, 8, 9], True, 2, None, None),
        ([7, 8, 9], True, 6, 2, None),
        ([7], False, 6, None, 7),
    ],
    ids=["in order", "reordered", "traced", "dropped", "split", "the only one"],
)
def test_sample_in_the_second_row(drawn, keeps_order, rows, place, expected):
    batch = Batch(None, drawn, Source([], 0, False, True, default_collate, keeps_order))
    sample = sample_in_row(batch, 1, rows, place)
    assert (sample and sample.index) == expected

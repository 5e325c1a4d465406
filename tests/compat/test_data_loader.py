"""These fail when torch changes what compat/data_loader.py knows of it."""

import pytest
from torch.utils.data import DataLoader

from pymonitor.compat.data_loader import iterate_through

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker processes|fork)")


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}]
)
def test_iterator_uses_our_sampler_and_collating_for_one_pass_only(options):
    loader = DataLoader(range(4), 2, collate_fn=sum, **options)
    for _ in range(2):
        iterator = iterate_through(loader, lambda sampler: list(sampler)[::-1], sum)
        assert iterator._index_sampler is loader.batch_sampler
        assert list(iterator) == [5, 1]
        assert list(loader) == [1, 5]
    fresh = DataLoader(range(4), 2, collate_fn=sum, **options)
    assert list(iterate_through(fresh, iter, max)) == [1, 3]
    assert fresh.collate_fn is sum

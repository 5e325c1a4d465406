import gc

import pytest


@pytest.fixture(autouse=True)
def _small_heap():
    """Models are found by a search of the heap, which the other tests have filled."""
    gc.freeze()
    yield
    gc.unfreeze()

import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def _no_late_reports():
    """A Training refers to itself, so it would report its skips in whichever test collected it."""
    yield
    gc.collect()

"""These tests run on a GPU under `make test-gpu`, and on the emulator everywhere."""

import pytest

from tests.device.card import Card


@pytest.fixture
def card(request):
    # Imported late, since this file is read before --extension takes effect.
    from pymonitor.backends import self_check

    if request.config.getoption("--gpu"):
        with Card().in_use() as card:
            assert self_check.kernel_obstacle(card.device) is None
            yield card
        return
    from tests.simt.stand_in import emulated_cuda

    with emulated_cuda() as runtime, Card(runtime).in_use() as card:
        yield card


def pytest_collection_modifyitems(config, items):
    other = "emulator_only" if config.getoption("--gpu") else "hardware_only"
    items[:] = [item for item in items if not item.get_closest_marker(other)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", "a device test may not be skipped"
    return report

"""These tests run on a GPU under `make test-gpu`, and on the emulator everywhere."""

import contextlib

import pytest
import torch


class RealCard:
    device = torch.device("cuda", 0)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        torch.cuda.synchronize()

    @contextlib.contextmanager
    def running_behind(self):
        torch.cuda._sleep(200_000_000)
        yield

    @contextlib.contextmanager
    def no_reads(self):
        torch.cuda.set_sync_debug_mode("error")
        try:
            with self.running_behind():
                yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def capture(self, work):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return graph.replay


@pytest.fixture
def card(request):
    """Enter it around whatever should run on the device."""
    # Imported late, since this file is read before --extension takes effect.
    from pymonitor import self_check

    if request.config.getoption("--gpu"):
        assert self_check.kernel_obstacle(RealCard.device) is None
        return RealCard()
    from tests.simt.card import EmulatedCard

    return EmulatedCard()


def pytest_collection_modifyitems(config, items):
    other = "emulator_only" if config.getoption("--gpu") else "hardware_only"
    items[:] = [item for item in items if not item.get_closest_marker(other)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", "a device test may not be skipped"
    return report

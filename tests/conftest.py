import gc
import importlib.util
import logging
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

TESTS = Path(__file__).parent

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite(
    "tests.builds",
    "tests.distributed.fixtures",
    "tests.device.script",
    "tests.support",
    "tests.tensor_cases",
    "tests.run.programs",
)


def pytest_addoption(parser):
    parser.addoption("--extension", help="another build of pymonitor._native to test")
    parser.addoption("--gpu", action="store_true", help="run tests/device and `device` on a card")
    parser.addoption(
        "--autograd-thread", action="store_true", help="run every backward pass as a GPU's runs"
    )


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and so would the programs that the tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if "PYTEST_XDIST_WORKER" in os.environ:
        # The other cores have workers of their own. The variable is for the tests' programs.
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = "1"
    if path := config.getoption("--extension"):
        assert "pymonitor" not in sys.modules
        spec = importlib.util.spec_from_file_location("pymonitor._native", path)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


def pytest_ignore_collect(collection_path, config):
    """tests/device needs a card: `--gpu`, or the emulation that tests/simt starts.

    tests/finetuning needs packages of its own, and is collected only when it is named.
    """
    if collection_path == TESTS / "device":
        return not (config.getoption("--gpu") or config.getoption("--extension"))
    return True if collection_path == TESTS / "finetuning" else None


def pytest_itemcollected(item):
    if "device" in getattr(item, "fixturenames", ()):
        item.add_marker("on_device")
    if item.path.is_relative_to(TESTS / "finetuning"):
        item.add_marker("finetuning")


def pytest_collection_modifyitems(items):
    """The longest start first, so that workers which run side by side finish together."""
    items.sort(key=lambda item: -(m.args[0] if (m := item.get_closest_marker("timeout")) else 0))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--gpu"):
        report.outcome, report.longrepr = "failed", "a test may not be skipped under --gpu"
    return report


def pytest_terminal_summary(terminalreporter):
    if native := sys.modules.get("pymonitor._native"):
        terminalreporter.write_line(f"extension: {native.__file__}")


@pytest.fixture(scope="session")
def device(request):
    """The first card under `--gpu`, and otherwise the CPU."""
    if not request.config.getoption("--gpu"):
        return torch.device("cpu")
    from pymonitor.backends.self_check import kernel_obstacle

    assert torch.cuda.device_count(), "--gpu needs a card, and torch sees none"
    card = torch.device("cuda", 0)
    assert kernel_obstacle(card) is None
    return card


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("on_both_threads"):
        threads = ["autograd"] if _is_backward_moved(metafunc.config) else ["caller", "autograd"]
        metafunc.parametrize("_backward_thread", threads, indirect=True)


def _is_backward_moved(config):
    return config.getoption("--autograd-thread") or config.getoption("--gpu")


@pytest.fixture(autouse=True)
def _backward_thread(request):
    from tests.autograd_thread import backward_on_autograds_thread

    is_asked_for = getattr(request, "param", None) == "autograd"
    moves = is_asked_for or request.config.getoption("--autograd-thread")
    # A card's pass moves by itself.
    is_on_card = request.config.getoption("--gpu") and {"device", "card"} & {*request.fixturenames}
    with backward_on_autograds_thread(moves and not is_on_card):
        yield


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """Models are found by a search of the heap, which the imports and other tests have filled.

    An earlier file's optimizers are collected first, or they would report during this one's tests.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _own_messages_only(request):
    """Scripted gradients look like all kinds of trouble, and a dropped optimizer reports late."""
    from pymonitor.telemetry.writer import wait_for_closing_writers

    wait_for_closing_writers(patience=1)
    is_muted = not request.node.get_closest_marker("logs_findings")
    logging.getLogger("pymonitor.findings").setLevel(logging.CRITICAL if is_muted else 0)

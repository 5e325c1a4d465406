import importlib.util
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.builds", "tests.support", "tests.tensor_cases")


def pytest_addoption(parser):
    parser.addoption("--extension", help="another build of pymonitor._native to test")


def pytest_configure(config):
    if path := config.getoption("--extension"):
        assert "pymonitor" not in sys.modules
        spec = importlib.util.spec_from_file_location("pymonitor._native", path)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


def pytest_terminal_summary(terminalreporter):
    if native := sys.modules.get("pymonitor._native"):
        terminalreporter.write_line(f"extension: {native.__file__}")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)

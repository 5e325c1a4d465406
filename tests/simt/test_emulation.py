"""Runs tests/device against a build in which the emulator plays the GPU."""

import pytest

from tests.builds import build, run_tests_against, sanitizer_environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
# The emulator is slow, so the other files are left to the run under the sanitizers.
QUICK = [
    f"tests/device/test_{name}.py"
    for name in ("kernels", "step", "tracing", "fallbacks", "fingerprints")
]


def test_device_path():
    extension = build("emulated", "-DPYMONITOR_EMULATE=ON")
    assert f"extension: {extension}" in run_tests_against(extension, "-m", "not slow", *QUICK)


def test_commands_on_the_device():
    extension = build("emulated", "-DPYMONITOR_EMULATE=ON")
    assert "2 passed" in run_tests_against(extension, "tests/device/test_commands.py")


def test_device_path_under_asan_and_ubsan():
    extension = build(
        "sanitized", "-DPYMONITOR_EMULATE=ON", "-DPYMONITOR_SANITIZE=address,undefined"
    )
    output = run_tests_against(
        extension, "--timeout=0", "-m", "not slow", "tests/device", env=sanitizer_environment()
    )
    assert f"extension: {extension}" in output

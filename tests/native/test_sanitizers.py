import pytest

from tests.builds import build, run_tests_against, sanitizer_environment


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_cpu_sources_and_bindings_are_clean_under_asan_and_ubsan():
    extension = build(
        "sanitized", "-DPYMONITOR_EMULATE=ON", "-DPYMONITOR_SANITIZE=address,undefined"
    )
    output = run_tests_against(
        extension,
        *("-m", "not slow", "tests/native", "tests/guard", "tests/telemetry/test_sinks.py"),
        *("--ignore", "tests/native/test_machine_code.py"),  # this build has no device code
        *("--ignore", "tests/guard/test_scenarios.py", "tests/logs/test_logs.py"),
        *("tests/model", "tests/updaters"),
        *("--ignore", "tests/guard/test_recorder.py"),  # its programs load the usual build
        *("tests/test_ops.py", "tests/test_optimizer.py"),
        *("-k", "not compile and not distributed"),  # long, and all in torch's own code
        env=sanitizer_environment(),
    )
    assert f"extension: {extension}" in output

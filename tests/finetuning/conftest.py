"""`make test-finetuning` runs these, with the packages of requirements-finetuning.txt."""

import os

import pytest

# The libraries read these as they are imported, and the programs that a test starts inherit them.
os.environ.update(
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    TOKENIZERS_PARALLELISM="false",
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _failed_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failed_if_skipped((yield))


def _failed_if_skipped(report):
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"may not be skipped: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """The folder of a tiny random model."""
    from tests.finetuning.recipes import save_base_model

    return save_base_model(tmp_path_factory.mktemp("base"))

"""The shape of the package, as pyproject.toml and CONTRIBUTING.md give it."""

from importlib import metadata

import pytest

import pymonitor
from tests.builds import ROOT, run
from tests.support import run_python


def test_imports_point_one_way():
    pytest.importorskip("importlinter")
    assert "2 kept, 0 broken" in run(["lint-imports", "--no-cache"]).stdout


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["report", ROOT / "tests/fixtures/version_1/run"],
        ["report", ROOT / "tests/fixtures/version_1/run/events.out.tfevents.0", "--json"],
    ],
)
def test_help_and_reports_do_not_import_torch(arguments):
    source = """
        import atexit, sys
        atexit.register(lambda: print("torch" in sys.modules))
        from pymonitor import Finding, StepRecord, diagnose
        from pymonitor.cli import main
        sys.exit(main(sys.argv[1:]))
    """
    assert run_python(source, *arguments).stdout.endswith("\nFalse\n")


def test_version_is_the_installed_one():
    assert pymonitor.__version__ == metadata.version("pymonitor")


def test_muted_wrapper_loads_no_plug_in():
    source = """
        import sys, torch, pymonitor
        optimizer = pymonitor.MonitoredOptimizer(torch.optim.SGD([torch.ones(1)]), mute="all")
        optimizer.step(), optimizer.findings(), optimizer.load_state_dict(optimizer.state_dict())
        print(*{name.split(".")[1] for name in sys.modules if name.startswith("pymonitor.")})
    """
    plug_ins = {"capture", "checks", "diagnosis", "formats", "outputs", "rewind", "tracing"}
    loaded = set(run_python(source).stdout.split())
    assert "guard" in loaded
    assert not loaded & plug_ins

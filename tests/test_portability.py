"""Importing the package and reading a log, in a Python that has nothing that only POSIX has."""

import pytest

from tests.builds import ROOT
from tests.support import run_python

RUN = ROOT / "tests/fixtures/version_1/run"
# Other libraries ask which system this is, and may then use these. So they are hidden from
# pymonitor's modules alone.
WITHOUT_POSIX = """
import builtins, os, signal, sys, types

MODULES = "fcntl grp posix pty pwd readline resource syslog termios tty".split()
NAMES = {
    os: '''fork register_at_fork pread pwrite preadv posix_fadvise fdatasync lockf uname getuid
        geteuid getpgid setsid killpg sysconf statvfs sched_getaffinity getloadavg mkfifo
        O_CLOEXEC O_NONBLOCK O_NOFOLLOW O_DIRECTORY''',
    signal: "SIGALRM SIGHUP SIGKILL SIGPIPE SIGQUIT SIGUSR1 alarm setitimer pthread_sigmask",
}
reduced = {
    module: types.SimpleNamespace(
        **{name: value for name, value in vars(module).items() if name not in names.split()}
    )
    for module, names in NAMES.items()
}

def import_without_posix(name, globals=None, *others, real=builtins.__import__, **options):
    module = real(name, globals, *others, **options)
    if not (globals or {}).get("__name__", "").startswith("pymonitor"):
        return module
    if name in MODULES:
        raise ModuleNotFoundError(name)
    return reduced.get(module, module)

builtins.__import__ = import_without_posix
"""


def test_every_public_name_is_imported():
    source = "from pymonitor import *; print(MonitoredOptimizer.__name__, diagnose(sys.argv[1]))"
    output = run_python(WITHOUT_POSIX + source, RUN).stdout
    assert output.startswith("MonitoredOptimizer")
    assert "nonfinite" in output


@pytest.mark.parametrize("log", [RUN, RUN / "events.out.tfevents.0"], ids=["folder", "events"])
def test_log_is_reported(log, tmp_path):
    source = "from pymonitor.cli import main; sys.exit(main(sys.argv[1:]))"
    page = tmp_path / "report.html"
    assert "nonfinite" in run_python(WITHOUT_POSIX + source, "report", log, "--html", page).stdout
    assert "nonfinite" in page.read_text()

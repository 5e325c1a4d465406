"""`pymonitor run --notify`."""

import json
import shlex
import signal
import sys

import pytest

from tests.cli.test_run import RANK, RUN, TORCHRUN, python, write
from tests.support import wait_until

pytestmark = pytest.mark.slow

APPEND = shlex.join(["sh", "-c", "cat >> told.jsonl"])
TRAIN = """
    import logging, math, os, signal, sys, time
    from tests.run.programs import plain

    logging.disable(logging.CRITICAL)
    os.chdir("/")
    kept = plain(math.nan if sys.argv[1] == "nan" else None, epochs=4)
    try:
        os.wait()
    except ChildProcessError:
        print("no child", time.time(), flush=True)
    if sys.argv[1] == "raise":
        raise RuntimeError("$(touch /dev/null); `x`")
    if sys.argv[1].startswith("SIG"):
        os.kill(os.getpid(), getattr(signal, sys.argv[1]))
        time.sleep(60)
"""


def notified(folder, how, command=APPEND):
    write(folder / "train.py", TRAIN)
    return python(folder, *RUN[:3], "--log-dir", "run", "--notify", command, "train.py", how)


def told(folder):
    path = folder / "told.jsonl"
    wait_until(lambda: path.exists() and '"ending"' in path.read_text())
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_each_warning_and_error_is_told_once_and_then_the_ending(tmp_path):
    job = notified(tmp_path, "nan")
    assert (job.returncode, job.stdout[:8]) == (0, "no child")
    *findings, ending = told(tmp_path)
    assert sorted((each["code"], each["severity"], each["step"]) for each in findings) == [
        ("bad_samples", "warning", 5),
        ("dead_run", "error", 5),
        ("nonfinite", "error", 5),
    ]
    assert (ending["event"], ending["state"], ending["status"]) == ("ending", "finished", "failed")
    assert {each["run"] for each in (*findings, ending)} == {str(tmp_path / "run")}


@pytest.mark.parametrize(
    ("how", "status", "state"),
    [
        ("well", 0, "finished"),
        ("raise", 1, "crashed"),
        ("SIGTERM", -signal.SIGTERM, "killed"),
        ("SIGKILL", -signal.SIGKILL, "killed"),
    ],
)
def test_ending_is_told_however_it_comes(how, status, state, tmp_path):
    assert notified(tmp_path, how).returncode == status
    (ending,) = told(tmp_path)
    assert ending["state"] == state


def test_program_that_never_trains_has_an_ending_too(tmp_path):
    write(tmp_path / "train.py", "import not_installed")
    assert python(tmp_path, *RUN[:3], "--notify", APPEND, "train.py").returncode == 1
    (ending,) = told(tmp_path)
    assert (ending["run"], ending["state"], ending["status"]) == (None, "crashed", "failed")
    assert "ModuleNotFoundError" in ending["message"]
    assert "not_installed" not in ending["message"]


def test_notices_hold_no_value_of_a_sample_and_no_text_of_an_exception(tmp_path):
    program = """
        from tests.run.programs import plain

        kept = plain(7.25e30, epochs=4)
        raise RuntimeError("token=secret")
        """
    write(tmp_path / "train.py", program)
    job = python(tmp_path, *RUN[:3], "--guard", "--notify", APPEND, "train.py")
    messages = " ".join(each["message"] for each in told(tmp_path))
    for private in ("7.25e+30", "secret", str(tmp_path)):
        assert private in job.stderr
        assert private not in messages
    assert "data set are: 21." in messages
    assert "RuntimeError at step 40. Fix that error, which came from line 5 of train.py" in messages


def test_failing_command_changes_nothing_and_its_arguments_are_not_shown(tmp_path):
    job = notified(
        tmp_path, "nan", shlex.join([sys.executable, "-c", "print(1); exit(3)", "token"])
    )
    assert (job.returncode, len(job.stdout.splitlines())) == (0, 1)
    assert job.stderr.count("the command of --notify failed (exit status 3)") == 4
    assert "token" not in job.stderr


def test_training_goes_on_while_the_command_waits(tmp_path):
    """The command ends only once the program has, after its first finding was passed on."""
    write(
        tmp_path / "train.py",
        """
        import pathlib
        from tests.run.programs import nan_data

        while not pathlib.Path("begun").exists():
            kept = nan_data(epochs=2)
        nan_data(epochs=2)
        pathlib.Path("trained").touch()
        """,
    )
    script = "touch begun; until [ -e trained ]; do sleep 0.1; done; cat >> told.jsonl"
    job = python(tmp_path, *RUN[:3], "--notify", shlex.join(["sh", "-c", script]), "train.py")
    assert "--notify failed" not in job.stderr
    assert told(tmp_path)[-1]["event"] == "ending"


@pytest.mark.parametrize("launcher", [TORCHRUN, ()])
def test_ranks_tell_of_each_thing_once(launcher, tmp_path):
    write(tmp_path / "train.py", RANK)
    job = python(tmp_path, *launcher, *RUN[:3], "--notify", APPEND, "train.py")
    assert job.returncode == 0, job.stderr
    names = sorted(each.get("code", "ending") for each in told(tmp_path))
    assert names == sorted({"bad_samples", "ending", "nonfinite", *names})
    (folder,) = tmp_path.glob("pymonitor-runs/train-*")
    assert {each["run"] for each in told(tmp_path)} == {str(folder)}

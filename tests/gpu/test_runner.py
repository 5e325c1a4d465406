"""The runner of `make test-gpu`, which has to hold up on the day that the checks do not."""

import ast
import os
import sys

import psutil
import pytest

from tests.builds import ROOT, run
from tests.gpu.checks import Check, run_checks
from tests.gpu.parts import TITLES, checks_of
from tests.support import wait_until


def shell(name, script, seconds=20, **arguments):
    return Check(name, seconds, ["sh", "-c", script], **arguments)


def outcomes_of(folder, *checks):
    return [(o.status, o.detail) for o in run_checks(checks, folder, folder, os.environ)]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_goes_on_after_a_hang_and_every_kind_of_failure(tmp_path):
    assert outcomes_of(
        tmp_path,
        shell("hangs", "(trap '' TERM; exec sleep 60) & echo $! > child; wait", seconds=0.5),
        shell("fails", "echo '1 failed, 2 passed in 0.1s'; exit 1"),
        shell("proves nothing", "echo fell back", expects="native kernels"),
        Check("is missing", 20, ["no-such-tool"]),
        shell("passes", "echo '3 passed in 0.1s'"),
    ) == [
        ("TIMED OUT", ""),
        ("FAILED", "1 failed, 2 passed"),
        ("FAILED", "fell back"),
        ("FAILED", "no-such-tool: No such file or directory"),
        ("ok", "3 passed"),
    ]
    wait_until(lambda: is_gone(int((tmp_path / "child").read_text())))


def test_time_that_one_check_leaves_goes_to_the_next(tmp_path):
    quick = shell("quick", "echo done", expects="done")
    slow = shell("slow", "sleep 0.2; echo done", seconds=0.01, expects="done")
    assert outcomes_of(tmp_path, quick, slow) == [("ok", "done")] * 2


def test_slow_prerequisite_takes_its_time_from_the_others(tmp_path):
    slow = shell("slow", "sleep 0.2; echo done", 0.01, expects="done", is_prerequisite=True)
    assert outcomes_of(tmp_path, slow, shell("next", "echo done", expects="done"))[0][0] == "ok"


def test_sanitizer_that_refuses_the_card_is_no_fault_of_ours(tmp_path):
    (refusing := tmp_path / "compute-sanitizer").write_text("#!/bin/sh\necho not supported; exit 1")
    refusing.chmod(0o755)
    checks = checks_of("d", False)[2:]
    first, *others = run_checks(checks, tmp_path, tmp_path, {"PATH": str(tmp_path)})
    assert (first.status, "even torch" in first.detail) == ("UNUSABLE", True)
    assert [outcome.status for outcome in others] == ["not run"] * 4


def takes_a_device(path):
    """Other than one that it emulates for itself."""
    source = path.read_text()
    functions = (n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.FunctionDef))
    return "def card(" not in source and any(
        (
            function.name.startswith("test_")
            or "fixture" in str(list(map(ast.unparse, function.decorator_list)))
        )
        and {"device", "card"} & {argument.arg for argument in function.args.args}
        for function in functions
    )


def test_every_test_that_takes_a_device_is_in_a_part():
    # The sanitizers run only a few of the tests that they are given.
    checks = [check for part in TITLES for check in checks_of(part, False)]
    commands = [c.command for c in checks if "--gpu" in c.command and "sanitized" not in c.command]
    files = [path.relative_to(ROOT) for path in ROOT.glob("tests/**/*.py") if takes_a_device(path)]
    assert len(files) > 20
    assert [
        file
        for file in files
        if file.name != "conftest.py"
        and not any(
            {str(file), str(file.parent)} & set(words) and f"--ignore={file}" not in words
            for words in commands
        )
    ] == []


@pytest.mark.parametrize("part", TITLES)
def test_part_leaves_half_a_minute_of_its_eight_to_spare(part):
    assert sum(check.seconds for check in checks_of(part, False)) <= 7.5 * 60


@pytest.mark.slow
def test_without_a_card_it_fails_at_once_and_offers_the_rehearsal(tmp_path):
    command = [sys.executable, "-m", "tests.gpu", "--workspace", tmp_path]
    result = run(command, {"CUDA_VISIBLE_DEVICES": ""}, check=False)
    title, card, *others = result.stdout.rpartition("\n\n")[2].splitlines()
    assert (result.returncode, title[:6]) == (1, "Part a")
    assert "FAILED" in card
    assert "--rehearse" in card
    assert others
    assert all("not run" in row for row in others)

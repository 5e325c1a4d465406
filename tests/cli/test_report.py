import json
import math
import re
import subprocess
import sys

import pytest

from pymonitor import diagnose
from pymonitor.cli import main, report
from tests.logs.logs import CSV, write
from tests.support import Run, codes


def test_text_and_json(tmp_path, capsys):
    path = str(write(tmp_path, CSV))
    assert main(["report", path]) == 0
    assert "WARNING loss_spike at step 600" in capsys.readouterr().out
    main(["report", path, "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert (printed["state"], printed["points"]) == ("unknown", 100)
    assert list(printed["verdict"]) == ["status", "text", "next"]
    assert list(printed["findings"][0]) == ["code", "severity", "step", "message", "evidence"]


@pytest.fixture
def logs(tmp_path):
    """One that is sound, one with a warning and one with an error."""
    texts = {"sound": CSV[: CSV.index("600,")], "spiky": CSV, "dead": CSV + "1010,nan,nan\n"}
    return {name: str(write(tmp_path, text, f"{name}/log.csv")) for name, text in texts.items()}


@pytest.mark.parametrize(
    ("names", "level", "status"),
    [
        ("sound", "warning", 0),
        ("spiky", "warning", 1),
        ("spiky", "error", 0),
        ("dead", "warning", 1),
        ("dead", "error", 1),
        ("sound dead spiky", "error", 1),
        ("sound spiky", "error", 0),
    ],
)
def test_fail_on(logs, names, level, status):
    paths = [logs[name] for name in names.split()]
    assert main(["report", *paths, "--fail-on", level]) == status
    assert main(["report", *paths]) == 0


def test_several_runs_are_compared(logs, tmp_path, capsys):
    page = tmp_path / "page.html"
    assert main(["report", *logs.values(), "--html", str(page), "--fail-on", "error"]) == 1
    text = capsys.readouterr().out
    assert text.startswith("1 of 3 runs has an error: dead. sound and spiky tie for best")
    assert "\nNext: Begin with dead." in text
    assert re.search(r"^spiky +1000 +[\d.]+ +- +0 +1$", text, re.MULTILINE)
    assert re.findall("^== (.*) ==$", text, re.MULTILINE) == list(logs)
    assert re.findall("<h2>(sound|spiky|dead)<", page.read_text()) == list(logs)
    assert page.read_text().count("<h3>Loss ") == 1

    main(["report", *logs.values(), "--json"])
    runs = json.loads(capsys.readouterr().out)["runs"]
    for run, path in zip(runs, logs.values(), strict=True):
        main(["report", path, "--json"])
        assert run == {"path": path, **json.loads(capsys.readouterr().out)}


def test_the_same_path_twice_is_two_runs(logs, capsys):
    main(["report", logs["sound"], logs["sound"]])
    assert capsys.readouterr().out.startswith("No fault was found in any of the 2 runs.")


def test_what_a_run_muted_stays_out_until_it_resumes_without(tmp_path, capsys):
    def train(mute, state=None):
        run = Run(log_dir=tmp_path, mute=mute)
        if state:
            run.model.load_state_dict(state[0])
            run.optimizer.load_state_dict(state[1])
        run.settle(5).step(math.nan)
        run.optimizer.close()
        status = main(["report", str(tmp_path), "--fail-on", "warning"])
        saved = run.model.state_dict(), run.optimizer.state_dict()
        return status, codes(diagnose(tmp_path)), saved

    *outcome, state = train("nonfinite")
    assert outcome == [0, []]
    assert "Left out, since the run muted them: nonfinite." in capsys.readouterr().out
    assert train((), state)[:2] == (1, ["nonfinite"])
    assert train("all")[:2] == (1, ["nonfinite"])


def test_page_and_text_of_several_fits(tmp_path, capsys):
    path = write(tmp_path, CSV + CSV)
    main(["report", str(path), "--html", str(tmp_path / "page.html")])
    assert "200 points in 2 fits" in " ".join(capsys.readouterr().out.split())
    assert "In fit 2 of 2: " in (tmp_path / "page.html").read_text()


def test_failures_are_one_line_and_overwrite_nothing(tmp_path, capsys, monkeypatch):
    def fails(*arguments):
        with pytest.raises(SystemExit, match="2"):
            main(["report", *map(str, arguments)])
        return capsys.readouterr().err

    path = write(tmp_path, CSV)
    assert "No such file" in fails(tmp_path / "missing")
    assert "not replaced" in fails(path, "--html", path)
    assert path.read_text() == CSV
    monkeypatch.setattr(report, "can_draw_pages", lambda: False)
    assert "report extra" in fails(path, "--html", tmp_path / "page.html")


def test_a_programs_other_optimizers_count_though_only_its_folder_is_named(tmp_path, capsys):
    Run(log_dir=tmp_path).settle(20).optimizer.close()
    other = Run(log_dir=tmp_path / "optimizer1").settle(20)
    for _ in range(15):
        other.step(loss=math.nan)
    other.optimizer.close()
    assert main(["report", str(tmp_path), "--fail-on", "error"]) == 1
    printed = capsys.readouterr()
    assert "not its other optimizers (subfolder optimizer1)" in " ".join(printed.out.split())
    assert "optimizer1: The run has failed" in printed.err
    main(["report", str(tmp_path), str(tmp_path / "optimizer1")])
    assert "Also in" not in capsys.readouterr().err


def test_a_reader_that_stops_early_is_no_error(logs):
    command = [sys.executable, "-u", "-m", "pymonitor", "report", logs["sound"]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        job.stdout.close()
        assert job.stderr.read() == b""


def test_page_replaces_only_an_earlier_page_or_an_empty_file(logs, tmp_path, capsys):
    (page := tmp_path / "index.html").write_text(mine := "<!DOCTYPE html><title>My run</title>")
    with pytest.raises(SystemExit, match="2"):
        main(["report", logs["sound"], "--html", str(page)])
    assert page.read_text() == mine
    page.write_text("")
    for name in ("sound", "dead"):
        assert main(["report", logs[name], "--html", str(page)]) == 0
    assert "The run has failed" in page.read_text()

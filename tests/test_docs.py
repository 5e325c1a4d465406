"""Runs the snippets of the manual, a page at a time."""

import contextlib
import io
import re
import shlex

import pytest

import pymonitor
from pymonitor.cli import main
from tests.builds import ROOT, run
from tests.manual import PAGES, blocks_of, has_in_order, train_py

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def what_a_reader_already_has():
    """The model, the loader and the criterion of the manual's `train.py`."""
    exec(train_py().partition("\noptimizer =")[0], names := {})
    return names


def without_figures(text):
    return re.sub(r"\d[\d.,e+]*", "#", text)


def wording_of(output):
    """Each finding, without its figures."""
    return set(
        re.split(r"(?:^| )(?:info|warning|error): ", without_figures(" ".join(output.split())))
    )


def run_command(line):
    words = shlex.split(line, comments=True)
    if words[0] == "make":
        run(["make", "--dry-run", *words[1:]])
    elif words[0] == "pymonitor":
        assert main(words[1:]) == int(line.partition("# exits with ")[2] or 0)
    else:
        assert words[:2] == ["pip", "install"]  # tests/install runs it


@each_page
def test_snippets_run_and_print_what_is_shown(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, printed = what_a_reader_already_has(), None
    for language, source in blocks_of(page):
        if language == "python":
            with contextlib.redirect_stdout(printed := io.StringIO()):
                exec(source, names)
        elif language == "sh":
            with contextlib.redirect_stdout(printed := io.StringIO()):
                for line in source.splitlines():
                    run_command(line)
        elif language == "text" and printed and "...\n" in source:
            assert has_in_order(without_figures(printed.getvalue()), without_figures(source))
        elif language == "text" and printed:
            # A busy machine can add findings about time.
            assert wording_of(printed.getvalue()) >= wording_of(source)
            if len(source.splitlines()) == 1:
                assert printed.getvalue() == source


def test_reference_has_every_public_name():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in pymonitor.__all__ if f"`{name}" not in reference] == []


@pytest.mark.parametrize("command", ["run", "report", "diff", "demo", "bench"])
def test_reference_has_every_option(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    options = set(re.findall(r"--[a-z-]+", capsys.readouterr().out)) - {"--help"}
    reference = (ROOT / "docs/reference.md").read_text()
    (entry,) = re.findall(rf"^- `pymonitor {command} .*(?:\n  .*)*", reference, re.M)
    assert options == set(re.findall(r"--[a-z-]+", entry))


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]

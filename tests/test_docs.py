"""Runs the snippets of the manual, a page at a time."""

import contextlib
import io
import re
import shlex

import pytest
import torch

from pymonitor.cli import main
from tests.builds import ROOT, run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def what_a_reader_already_has():
    data = torch.utils.data.TensorDataset(torch.randn(64, 4), torch.randn(64, 1))
    loader, criterion = torch.utils.data.DataLoader(data, 4), torch.nn.MSELoss()
    return {
        "torch": torch,
        "model": torch.nn.Linear(4, 1),
        "loader": loader,
        "criterion": criterion,
    }


def wording_of(output):
    """Each finding, without its figures or whatever depends on the machine's speed."""
    findings = re.split(r"(?:^| )(?:info|warning|error): ", " ".join(output.split()))
    return {re.sub(r"\d[\d.,e+]*", "#", f) for f in findings if not f.startswith("slowdown")}


def run_command(words):
    if words[0] == "make":
        run(["make", "--dry-run", *words[1:]])
    elif words[0] == "pymonitor":
        assert main(words[1:]) == 0
    else:
        assert words[:2] == ["pip", "install"]  # tests/install runs it


@each_page
def test_snippets_run_and_print_what_is_shown(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, printed = what_a_reader_already_has(), None
    for language, source in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S):
        if language == "python":
            with contextlib.redirect_stdout(printed := io.StringIO()):
                exec(source, names)
        elif language == "sh":
            with contextlib.redirect_stdout(printed := io.StringIO()):
                for line in source.splitlines():
                    run_command(shlex.split(line, comments=True))
        elif printed and language != "console":  # tests/cli/test_run.py runs those
            # A busy machine can add findings about time.
            assert wording_of(printed.getvalue()) >= wording_of(source)


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]

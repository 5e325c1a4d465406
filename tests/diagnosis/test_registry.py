"""Checks are found by their names, and declare themselves."""

import re
from typing import get_args

import pytest

from pymonitor import Finding
from pymonitor.diagnosis import registry
from pymonitor.records import CODES
from tests.support import ROOT

SOURCES = get_args(registry.Source)
DECLARING = [
    path
    for path in sorted((ROOT / "pymonitor/checks").glob("*/*.py"))
    if re.search(r"^CHECK = ", path.read_text(), re.M)
]


def test_codes_of_the_core_are_those_of_the_checks():
    assert {code for source in SOURCES for code in registry.codes_reading(source)} == set(CODES)
    assert {path.stem for path in DECLARING} <= set(CODES)


@pytest.mark.parametrize("path", DECLARING, ids=lambda path: path.stem)
def test_declaration_is_read_as_it_is_written_and_names_its_files(path):
    check = registry.declaration(code := path.stem)
    assert check == registry.module_of(path.parent.name, code).CHECK
    assert check.code == code
    assert check.reads == tuple(s for s in SOURCES if code in registry.codes_reading(s))
    assert (check.role == "cause") == (check.precedence < 200)


def test_no_two_checks_have_one_precedence():
    assert len({registry.declaration(path.stem).precedence for path in DECLARING}) == len(DECLARING)


@pytest.mark.parametrize("code", ["from_a_later_release", "../../records"])
def test_unknown_code_is_summarized_plainly(code):
    summary = registry.summarize(Finding(code, "warning", 7, "", {}))
    assert summary == ("there is a finding at step 7", "Read it")

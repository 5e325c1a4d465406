"""A program written against the release keeps working."""

import json

import pytest

from tests.release.interface import describe
from tests.support import ROOT, run_python

# CHANGELOG.md gives the upgrade step for each.
RENAMED = {"param_norms": "grad_norms"}


def read_released_interface():
    text = (ROOT / "tests/fixtures/version_1/interface.json").read_text()
    for old, new in RENAMED.items():
        text = text.replace(old, new)
    return {
        name: [parameter for parameter in parameters if not parameter[0].startswith("_")]
        for name, parameters in json.loads(text).items()
    }


RELEASED = read_released_interface()


@pytest.mark.parametrize("name", RENAMED)
def test_changelog_gives_the_step_for_a_renamed_name(name):
    lines = (ROOT / "CHANGELOG.md").read_text().splitlines()
    assert any(name in line and RENAMED[name] in line for line in lines)


@pytest.mark.parametrize("name", RELEASED)
def test_released_name_takes_its_arguments_and_needs_no_others(name):
    released, now = RELEASED[name], describe()[name]
    assert [parameter for parameter in now if parameter in released] == released
    positional = [parameter for parameter in released if parameter[1] != "KEYWORD_ONLY"]
    assert now[: len(positional)] == positional
    for parameter in now:
        _, kind, default = parameter
        assert parameter in released or default is not None or kind.startswith("VAR_")


@pytest.mark.parametrize("imports", ["pymonitor, torch", "torch, pymonitor"])
def test_importing_the_package_is_enough_for_its_operators(imports):
    source = f"import {imports}; print(torch.ops.pymonitor.grad_stats([torch.ones(9)])[0].item())"
    assert run_python(source).stdout.strip() == "3.0"

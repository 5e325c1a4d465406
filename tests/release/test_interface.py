"""A program written against the release keeps working."""

import json

import pytest

from tests.release.interface import describe
from tests.support import ROOT, run_python

RELEASED = json.loads((ROOT / "tests/fixtures/version_1/interface.json").read_text())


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

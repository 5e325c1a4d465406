"""examples/fine_tune.py, which downloads a pretrained model."""

import sys

import pytest

from pymonitor import diagnose
from tests.builds import ROOT, run

pytestmark = pytest.mark.timeout(600)


@pytest.mark.parametrize("is_fixed", [False, True])
def test_model_stops_writing_exactly_if_there_is_no_warning(is_fixed, tmp_path):
    command = [sys.executable, "-m", "pymonitor", "run", ROOT / "examples/fine_tune.py"]
    output = run([*command, *(["--fixed"] if is_fixed else [])], cwd=tmp_path).stdout
    (folder,) = (tmp_path / "pymonitor-runs").iterdir()
    warnings = [f for f in diagnose(folder) if f.severity != "info" and f.code != "slowdown"]
    causes = [finding.evidence.get("cause") for finding in warnings]
    assert causes == ([] if is_fixed else ["end_token_never_a_label"])
    assert ("<|endoftext|>" in output) == is_fixed

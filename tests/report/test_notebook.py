import copy
import math
import pickle

from pymonitor import Finding, diagnose
from tests.logs.logs import CSV, write
from tests.support import Run


def test_finding_shows_as_html_in_which_its_text_stays_text():
    shown = Finding("<i>", "error", 7, "In <script>: a & b", {"<u>": "<img>"})._repr_html_()
    assert "Error: &lt;i&gt;</strong> at step 7" in shown
    assert "In &lt;script&gt;: a &amp; b" in shown
    assert not any(tag in shown for tag in ("<i>", "<script", "<u>", "<img"))


def test_findings_are_a_list_that_shows_the_gravest_first(tmp_path):
    findings = diagnose(write(tmp_path, CSV + "1010,nan,nan\n"))
    assert [finding.severity for finding in findings] == ["warning", "error", "error"]
    shown = findings._repr_html_()
    assert shown.index("dead_run") < shown.index("loss_spike")
    assert isinstance(findings, list)
    assert repr(findings) == repr(list(findings))
    assert type(pickle.loads(pickle.dumps(findings))) is list
    assert copy.deepcopy(findings) == findings
    findings *= 4
    assert "<summary>4 more</summary>" in findings._repr_html_()
    findings.append("a note")
    assert findings._repr_html_() is None


def test_a_live_runs_findings_show_too():
    run = Run()
    assert run.optimizer.findings()._repr_html_() == "<p>No findings.</p>"
    run.step(math.nan)
    assert "Warning: nonfinite" in run.optimizer.findings()._repr_html_()

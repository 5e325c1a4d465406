"""A report as one self-contained page. It needs the `report` extra."""

import base64
from importlib import resources

import jinja2

from pymonitor.diagnosis.offline import Report
from pymonitor.records import by_severity
from pymonitor.report import charts, text

_SHOWN_FIRST = 6


def render(report: Report, title: str) -> str:
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    findings = by_severity(report.findings)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(source).render(
        title=title,
        opening=[text.describe_log(report), text.describe_guard(report)],
        findings=findings[:_SHOWN_FIRST],
        further_findings=findings[_SHOWN_FIRST:],
        charts={chart.title: base64.b64encode(chart.png).decode() for chart in charts.draw(report)},
    )

"""One or more runs as one self-contained page. It needs the `report` extra."""

import functools
import json
from collections.abc import Mapping

import jinja2
import numpy as np

from pymonitor.records import by_severity
from pymonitor.report import charts, comparison, layer_maps, lines, parting, ranking, text
from pymonitor.report.diagnose import Report
from pymonitor.report.shared import shared_report
from pymonitor.report.verdict import judge


def render(runs: Mapping[str, Report]) -> str:
    runs = {name: shared_report(report) for name, report in runs.items()}
    parted = parting.find(runs)
    with np.errstate(all="ignore"):
        return _template().render(
            title=next(iter(runs)) if len(runs) == 1 else f"{len(runs)} runs",
            verdict=comparison.judge_all(runs),
            columns=comparison.COLUMNS,
            settings=[*ranking.describe_settings(runs), *parted.sentences],
            charts=charts.draw_all(runs, parted.step),
            runs=[
                {
                    "name": name,
                    "verdict": judge(report),
                    "facts": text.describe(report),
                    "figures": comparison.figures(report),
                    "findings": by_severity(report.findings),
                    "maps": layer_maps.draw(report),
                }
                for name, report in runs.items()
            ],
        )


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = lambda share: f"{100 * share:.2f}%"
    environment.filters["as_json"] = lambda value: json.dumps(value, ensure_ascii=False)
    environment.globals["size"] = lines.SIZE
    return environment.get_template("page.html")

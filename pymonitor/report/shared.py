"""A report as it may be passed on to other people."""

import importlib.util
from dataclasses import replace

from pymonitor.diagnosis.names import is_standard
from pymonitor.logs.columns import Series
from pymonitor.logs.table import Fit
from pymonitor.records import as_shared
from pymonitor.report.diagnose import Report

INSTALL_EXTRA = "install the report extra, with pip install '.[report]' in pymonitor's folder"
# In console output, a name that comes less often may be a part of a command or of a sample.
_RECURRING = 3


def can_draw_pages() -> bool:
    return all(map(importlib.util.find_spec, ("jinja2", "PIL")))


def shared_report(report: Report) -> Report:
    """All that a page is made from, its verdict included. See Note [What is shared]."""

    def named(columns: list[Series]) -> list[Series]:
        if not report.log.is_console:
            return columns
        return [s for s in columns if len(s.values) >= _RECURRING or is_standard(s.name)]

    fits = [
        Fit(fit.curve, fit.name, fit.loss_name, rates=named(fit.rates), metrics=named(fit.metrics))
        for fit in report.fits
    ]
    log = replace(report.log, fits=fits, doubts=[], other_losses=[])
    findings, muted = (list(map(as_shared, each)) for each in (report.findings, report.muted))
    return replace(report, log=log, findings=findings, fits=fits, muted=muted)

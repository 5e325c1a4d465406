"""The report as a cell's output. The notebook's file keeps it, so it is the shared form."""

import html
from collections.abc import Mapping
from typing import TYPE_CHECKING

from pymonitor.diagnosis.names import Keys
from pymonitor.formats.steps import FILE_NAME
from pymonitor.report import text
from pymonitor.report.diagnose import Report, make_report, report_from_memory
from pymonitor.report.shared import INSTALL_EXTRA, can_draw_pages, shared_report

if TYPE_CHECKING:
    from pymonitor.guard.monitor import Monitor

# A frame keeps the page's styles and the notebook's apart. The page itself may run no script, so
# the notebook fits the frame to it. Where that is not allowed, the frame scrolls.
_FRAME = (
    '<iframe title="pymonitor report" sandbox="allow-same-origin" onload="{fit}" '
    'style="display:block;width:100%;height:44rem;border:0" srcdoc="{page}"></iframe>'
)
_FIT = (
    "const page = this.contentDocument.documentElement; new ResizeObserver(() => "
    "{ if (page.offsetHeight) this.style.height = page.offsetHeight + 1 + 'px' }).observe(page)"
)


def as_text(runs: Mapping[str, Report]) -> str:
    shared = {name: shared_report(report) for name, report in runs.items()}
    first, *others = shared.values()
    return text.several_as_text(shared) if others else text.as_text(first)


def as_html(runs: Mapping[str, Report]) -> str:
    if not can_draw_pages():
        words = f"{as_text(runs)}\n\nFor the charts, {INSTALL_EXTRA}."
        return f"<pre>{html.escape(words)}</pre>"
    from pymonitor.report import page

    whole = page.render(runs).encode(errors="replace").decode()
    return _FRAME.format(fit=html.escape(_FIT), page=html.escape(whole))


def wrapper_as_html(monitor: "Monitor") -> str | None:
    """`None` before the first step, or if the run has neither a folder nor a diagnosis."""
    if not monitor.has_stepped:
        return None
    findings, name = monitor.findings(reread=False), type(monitor.guard.optimizer).__name__
    monitor.recorder.finish_writing()
    if folder := monitor.folder and monitor.plug_in("files").folder.locate():
        report = make_report(folder / FILE_NAME, Keys())
    elif findings is not None:
        curve, counts = monitor.plug_in("diagnosis").live.history()
        report = report_from_memory(curve, counts, findings)
    else:
        return None
    return as_html({monitor.settings.name or name: report})

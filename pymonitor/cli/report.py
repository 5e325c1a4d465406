"""`pymonitor report`."""

import argparse
import shutil
import sys
from pathlib import Path

from pymonitor.diagnosis.names import Keys
from pymonitor.formats import own_files, run_folders
from pymonitor.logs.folders import logs_in
from pymonitor.records import SEVERITIES
from pymonitor.report import comparison, text
from pymonitor.report.diagnose import Report, choose_keys, make_report
from pymonitor.report.shared import INSTALL_EXTRA, can_draw_pages
from pymonitor.report.verdict import judge

PAGE_SIGNATURE = b"<title>pymonitor: "


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        type=Path,
        nargs="+",
        metavar="PATH",
        help="a run's folder, TensorBoard events, MLflow's metrics, JSON, JSON Lines, CSV, a "
        "notebook or console output. Several, or a folder of several, are compared",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the text")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with charts")
    parser.add_argument(
        "--fail-on",
        choices=SEVERITIES[1:],
        help="exit with 1 if there is a finding that is at least this grave",
    )
    for column in ("loss", "grad-norm", "step"):
        parser.add_argument(f"--{column}-key", metavar="NAME", help=f"the {column} column")
    parser.add_argument(
        "--pattern",
        metavar="REGEX",
        help="for each line, with the groups (?P<loss>...) and any of step, grad_norm and epoch",
    )


def run(options: argparse.Namespace) -> int:
    if options.html and not can_draw_pages():
        raise ValueError(f"--html needs jinja2 and pillow: {INSTALL_EXTRA}")
    if options.html and not _may_replace(options.html):
        raise ValueError(
            f"{options.html} exists and is not a page of pymonitor's, so it was not replaced. "
            "Choose another name, or delete it"
        )
    keys = choose_keys(options.loss_key, options.grad_norm_key, options.step_key, options.pattern)
    options.paths = [log for path in options.paths for log in logs_in(path)]
    reports = [make_report(path, keys) for path in options.paths]
    paths, is_one = list(map(str, options.paths)), len(reports) == 1
    runs = dict(zip(comparison.short_names(options.paths), reports, strict=True))
    if options.json:
        print(text.as_json(reports[0]) if is_one else text.several_as_json(paths, reports))
        for report in reports:
            print(text.printable(text.describe_log(report)), file=sys.stderr)
    elif is_one:
        print_text(reports[0])
    else:
        print(text.several_as_text(runs, _width()))
    if options.html:
        _write_page_of(runs, options.html)
        print(f"\nWrote {options.html}", file=sys.stderr)
    for folder in _other_optimizers(options.paths):
        reports.append(make_report(folder, Keys()))
        print(text.printable(f"\nAlso in {folder}: {judge(reports[-1]).sentence}"), file=sys.stderr)
    failing = SEVERITIES[SEVERITIES.index(options.fail_on) :] if options.fail_on else ()
    return int(any(f.severity in failing for report in reports for f in report.findings))


def _other_optimizers(paths: list[Path]) -> list[Path]:
    """Those that `pymonitor run` has put inside the first one's folder."""
    given = {path.expanduser().resolve() for path in paths}
    others = (run for path in paths for run in run_folders.other_optimizers(path.expanduser()))
    return [run for run in others if run.resolve() not in given]


def print_text(report: Report) -> None:
    print(text.as_text(report, _width()))


def _width() -> int:
    return min(shutil.get_terminal_size((100, 24)).columns, 100)


def write_page(report: Report, title: str, path: Path) -> None:
    _write_page_of({title: report}, path)


def _write_page_of(runs: dict[str, Report], path: Path) -> None:
    from pymonitor.report import page

    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page.render(runs).lstrip(), encoding="utf-8", errors="replace")


def _may_replace(path: Path) -> bool:
    """An empty file, as `mktemp` makes one, holds nothing to lose."""
    is_filled = path.is_file() and path.stat().st_size > 0
    return not is_filled or own_files.is_ours(path, PAGE_SIGNATURE)

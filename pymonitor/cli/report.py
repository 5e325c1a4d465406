"""`pymonitor report`."""

import argparse
import importlib.util
import shutil
import sys
from pathlib import Path

from pymonitor.diagnosis.offline import Report, choose_keys, make_report
from pymonitor.report import text

INSTALL_EXTRA = "install the report extra, with pip install '.[report]' in pymonitor's folder"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        type=Path,
        help="a run's folder, TensorBoard events, MLflow's metrics, JSON, JSON Lines, CSV, a "
        "notebook or console output",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the text")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with charts")
    for column in ("loss", "grad-norm", "step"):
        parser.add_argument(f"--{column}-key", metavar="NAME", help=f"the {column} column")
    parser.add_argument(
        "--pattern",
        metavar="REGEX",
        help="for each line, with the groups (?P<loss>...) and any of step, grad_norm and epoch",
    )


def run(options: argparse.Namespace) -> int:
    if options.html and not can_write_pages():
        raise ValueError(f"--html needs matplotlib and jinja2: {INSTALL_EXTRA}")
    if options.html and options.html.exists() and not _is_page(options.html):
        raise ValueError(f"{options.html} exists and is not a page, so it was not replaced")
    keys = choose_keys(options.loss_key, options.grad_norm_key, options.step_key, options.pattern)
    report = make_report(options.path, keys)
    if options.json:
        print(text.as_json(report))
        print(text.describe_log(report), file=sys.stderr)
    else:
        print_text(report)
    if options.html:
        write_page(report, str(options.path), options.html)
        print(f"\nWrote {options.html}", file=sys.stderr)
    return 0


def print_text(report: Report) -> None:
    print(text.as_text(report, min(shutil.get_terminal_size((100, 24)).columns, 100)))


def can_write_pages() -> bool:
    return all(map(importlib.util.find_spec, ("jinja2", "matplotlib")))


def write_page(report: Report, title: str, path: Path) -> None:
    from pymonitor.report import page

    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page.render(report, title), encoding="utf-8", errors="replace")


def _is_page(path: Path) -> bool:
    """So that a slip of the arguments cannot overwrite a log."""
    if path.suffix.lower() in (".html", ".htm") or not path.is_file():
        return True
    with path.open("rb") as file:
        return file.read(9) in (b"", b"<!DOCTYPE")

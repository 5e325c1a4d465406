"""Writes docs/findings.md from the checks and their programs: python -m tools.findings_page"""

import ast
import textwrap
from pathlib import Path

from pymonitor.diagnosis import registry
from pymonitor.records import CODES

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs/findings.md"
PROGRAMS = ROOT / "examples/findings"

_OPENING = """\
# The findings

Each entry says what a code means and what to do. Its example is a small program that gets the
finding, beside a corrected one. [The reference](reference.md#finding) lists the evidence.

Findings about samples need `pymonitor run`, `track` or a trainer, and `train_mode` needs
`pymonitor run`. Another program's log can give only those that its numbers and messages show.
`python -m tools.findings_page` writes this page from the checks' own files.
"""


def render() -> str:
    return "\n".join([_OPENING, *map(_entry, sorted(CODES))])


def _entry(code: str) -> str:
    meaning = _summary(registry.source_of(code))
    advice = registry.declaration(code).advice
    fault = _summary((PROGRAMS / code / "faulty.py").read_text())
    text = f"{meaning} **{advice}.** [Example](../examples/findings/{code}/): {fault}"
    return f"## {code}\n\n{textwrap.fill(text, 120, break_on_hyphens=False)}\n"


def _summary(source: str) -> str:
    """The first paragraph of a module's docstring."""
    return (ast.get_docstring(ast.parse(source)) or "").split("\n\n")[0]


if __name__ == "__main__":
    PAGE.write_text(render())

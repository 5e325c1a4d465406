"""The manual's pages and their code blocks."""

import re

from tests.builds import ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("benchmarks/**/README.md")),
]


def blocks_of(page):
    """The language and the text of each."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)


def train_py():
    """The program that the console sessions run."""
    return dict(blocks_of(ROOT / "docs/diagnosis.md"))["py"]


def has_in_order(output, shown):
    """Whether `shown` is an excerpt of the output, in which a line of dots stands for a gap."""
    parts = (re.escape(" ".join(part.split())) for part in shown.split("...\n"))
    return re.search(".*".join(parts), " ".join(output.split())) is not None

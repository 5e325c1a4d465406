"""Finds the checks by their names.

Note [A check is one file]: the check of a code is `checks/<what it reads>/<code>.py`. It declares
itself as `CHECK = Check(...)`, with keywords whose values are all literals. The declaration is read
from the source and not imported, because a report must word the findings of the loop and of the
batches without torch. The file itself is imported only by whoever runs it, so a muted one never is.

Its two programs, `examples/findings/<code>/faulty.py` and `corrected.py`, are its test and its
example in docs/findings.md.
"""

import ast
import functools
import importlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple, get_args

from pymonitor.records import CODES, Finding

Source = Literal["curve", "batch", "loop", "timing", "validation", "ending"]

_CHECKS = Path(__file__).parent.with_name("checks")


@dataclass(frozen=True, kw_only=True)
class Check:
    """What the engine, the report and the manual know of a code.

    Attributes:
        code: The name of its file, which is also in `records.CODES`.
        reads: The folders that have a file of that name. The first of them holds this declaration.
        headline: Completes "The run needs attention: ...". It may hold `{step}`.
        advice: What to do, as a sentence with no full stop.
        kinds: The headline and the advice for a `kind` in the evidence, where those above misfit.
        role: A `cause` is a mistake that can explain other findings. An error of a `failure` means
            that the run is lost. Anything else is a `symptom`.
        precedence: Among findings of one severity, the lowest leads the verdict. Causes are below
            200, so that they come before their effects.
        once_per: The code is said once for each value of these keys of its evidence, of which
            `"step"` stands for the finding's own. With none, it is said once in a run.
        adds_after_resume: Whether a resumed run's finding stands beside the one from before, as it
            must if it names other samples. Otherwise the first one stands.
        is_event: Whether a run can have many. Of those with no `origin`, the first of each severity
            is logged, and their number at the end.
        hindsight_steps: Such a one is told only once this many more steps have shown what it is.
        onset_may_move: Whether its step can change as more are seen, which is then no news.
    """

    code: str
    reads: tuple[Source, ...]
    headline: str
    advice: str
    role: Literal["cause", "failure", "symptom"]
    precedence: int
    kinds: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    once_per: tuple[str, ...] = ()
    adds_after_resume: bool = False
    is_event: bool = False
    hindsight_steps: int = 0
    onset_may_move: bool = False

    def summary(self, finding: Finding) -> "Summary":
        usual = self.headline, self.advice
        headline, advice = self.kinds.get(str(finding.evidence.get("kind")), usual)
        return Summary(headline.format(step=finding.step), advice)


class Summary(NamedTuple):
    headline: str
    advice: str


@functools.cache
def codes_reading(source: Source) -> tuple[str, ...]:
    return tuple(code for code in CODES if _path(source, code).is_file())


def load(source: Source, muted: Collection[str] = ()) -> dict[str, ModuleType]:
    """Imports the checks that read this source and are not muted."""
    codes = [] if "all" in muted else [code for code in codes_reading(source) if code not in muted]
    return {code: module_of(source, code) for code in codes}


def module_of(source: Source, name: str) -> ModuleType:
    return importlib.import_module(f"pymonitor.checks.{source}.{name}")


@functools.lru_cache(maxsize=4 * len(CODES))
def declaration(code: str) -> Check:
    """A file of a later release, or a program, can bring a code that has none."""
    source = source_of(code)
    for statement in ast.parse(source).body:
        match statement:
            case ast.Assign([ast.Name("CHECK")], ast.Call(keywords=keywords)):
                return Check(**{str(each.arg): ast.literal_eval(each.value) for each in keywords})
    return Check(
        code=code,
        reads=(),
        headline="there is a finding at step {step}",
        advice="Read it",
        role="symptom",
        precedence=1000,
    )


def source_of(code: str) -> str:
    """The text of the file that declares it, or nothing."""
    paths = [_path(source, code) for source in get_args(Source)] if code in CODES else []
    return next((path.read_text(encoding="utf-8") for path in paths if path.is_file()), "")


def summarize(finding: Finding) -> Summary:
    """A check of the curve or the ending may have a `summarize` that looks at the evidence."""
    own = _own_function(finding.code, "summarize")
    summary: Summary = (own or declaration(finding.code).summary)(finding)
    return summary


def log_level(finding: Finding, usual: int) -> int:
    """Likewise, it may have a `log_level`. The usual one is that of the finding's severity."""
    own = _own_function(finding.code, "log_level")
    return int(own(finding, usual)) if own else usual


def _own_function(code: str, name: str) -> Any:
    sources = (source for source in declaration(code).reads if source in ("curve", "ending"))
    return next((getattr(module_of(source, code), name, None) for source in sources), None)


def _path(source: Source, code: str) -> Path:
    return _CHECKS / source / f"{code}.py"

"""Runs the programs of benchmarks/loops as tests."""

import pytest

from benchmarks.loops.harness import PROGRAMS


def each_program(*files, but=(), also_quick=()):
    """The quick tests have those of round 0, and the later ones that alone reach some branch."""
    chosen = [p for p in PROGRAMS if p.file in files and p.name not in but]
    params = [
        pytest.param(p, id=p.name, marks=list(_marks(p, p.name in also_quick))) for p in chosen
    ]
    assert chosen
    assert {p.name for p in chosen}.issuperset(also_quick)
    return pytest.mark.parametrize("program", params)


def _marks(program, is_quick):
    if program.known_failure:
        yield pytest.mark.xfail(reason=program.known_failure, raises=AssertionError, strict=True)
    if program.is_slow or (program.held_out_in and not (is_quick or program.known_failure)):
        yield pytest.mark.slow


def assert_judged_rightly(program, caplog):
    """A mistake is named in time, and a correct program gets no warning from any check."""
    warnings = program.warnings()
    assert program.is_caught_by(warnings) if program.code else not warnings, warnings
    assert "stopped looking" not in caplog.text

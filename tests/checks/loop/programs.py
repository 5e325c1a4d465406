"""Runs the programs of benchmarks/loops as tests."""

import pytest

from benchmarks.loops.harness import PROGRAMS


def each_program(*files, but=()):
    chosen = [p for p in PROGRAMS if p.file in files and p.name not in but]
    params = [pytest.param(p, id=p.name, marks=list(_marks(p))) for p in chosen]
    assert params
    return pytest.mark.parametrize("program", params)


def _marks(program):
    if program.known_failure:
        yield pytest.mark.xfail(reason=program.known_failure, raises=AssertionError, strict=True)
    if program.is_slow or (program.held_out_in and not program.known_failure):
        yield pytest.mark.slow


def assert_judged_rightly(program, caplog):
    """A mistake is named in time, and a correct program gets no warning from any check."""
    warnings = program.warnings()
    assert program.is_caught_by(warnings) if program.code else not warnings, warnings
    assert "stopped looking" not in caplog.text

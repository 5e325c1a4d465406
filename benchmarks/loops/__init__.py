"""Correct and mistaken training programs, for the checks of the loop."""

from benchmarks.loops import programs  # noqa: F401 (it fills `harness.PROGRAMS`)

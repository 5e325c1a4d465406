"""Correct and mistaken training programs, for the checks of the loop."""

from benchmarks.loops import correct_loops, correct_models, mistaken, trainers  # noqa: F401

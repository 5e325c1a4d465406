"""Correct and mistaken training programs, for the checks of the loop."""

from benchmarks.loops import (  # noqa: F401 (each adds its programs to a batch)
    architectures,
    correct_loops,
    correct_models,
    data_and_precision,
    fourth_correct,
    mistaken,
    ranks,
    second_correct,
    second_mistaken,
    third_correct,
    trainers,
)

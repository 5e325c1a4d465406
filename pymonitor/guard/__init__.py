"""Measures, judges and enforces a step. Runs on the training thread."""

"""Carries out `Policy.on_divergence`. What to do is decided in csrc/core/rewind.h."""

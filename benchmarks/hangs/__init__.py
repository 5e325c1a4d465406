"""Hangs, pauses and slow ranks on gloo ranks on loopback. benchmarks/README.md has the figures."""

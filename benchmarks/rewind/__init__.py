"""Runs whose weights go bad, and what a rewind makes of them."""

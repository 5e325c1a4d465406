"""Checks of the batches that `track` kept, one a file. `inspector.py` runs them."""

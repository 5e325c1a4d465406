"""`track`, and what it learns about batches."""

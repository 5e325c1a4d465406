"""Diagnosis of the batches that `track` kept."""

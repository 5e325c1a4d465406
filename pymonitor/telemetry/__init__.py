"""Carries records from the ring to files and sinks, off the training thread."""

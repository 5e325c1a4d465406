"""The checks, one code a file, by what they read: the curve, the batches or the loop."""

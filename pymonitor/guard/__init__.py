"""The guarded step, and the lifetime of what records it."""

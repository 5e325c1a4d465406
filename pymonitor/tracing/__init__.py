"""Traces a non-finite value back to the operation, module and line that made it."""

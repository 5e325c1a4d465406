"""Reads records and logs, and says what went wrong. It never steers a step."""

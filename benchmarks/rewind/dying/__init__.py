"""Runs whose weights go bad. Each file has one kind of fault, in a table named DYING."""

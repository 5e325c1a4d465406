"""Runs that are lost or badly hurt without a guard. Each file has one kind of fault."""

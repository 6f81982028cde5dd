"""Prints the results of the planning commands."""

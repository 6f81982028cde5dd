"""Runs the reserve, permit and bind plugins for a plan."""

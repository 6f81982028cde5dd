"""Reads allocation candidates from Placement and writes allocations to it."""

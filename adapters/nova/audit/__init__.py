"""Compares Nova's servers and migrations with their allocations in Placement, for the command `audit`."""

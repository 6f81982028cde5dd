"""Constraints on a host's own attributes."""

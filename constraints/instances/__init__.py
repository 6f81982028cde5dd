"""Constraints that depend on where other instances are."""

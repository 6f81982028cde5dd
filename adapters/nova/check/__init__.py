"""Checks a cloud before it switches to shardsched."""

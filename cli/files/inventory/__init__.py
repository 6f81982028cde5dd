"""Reads and writes inventory files in YAML, JSON and CSV."""

"""Definitions of the configuration options."""

"""Validates parsed configuration files against the option definitions, and merges them."""

"""Finds, parses and checks configuration files."""

"""Finds and parses configuration files, and converts option values from text."""

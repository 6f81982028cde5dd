"""Validates and formats text: names, URLs, and the lists and counts in messages."""

"""Parsers for JSON, YAML and CSV whose errors name the file and the line."""

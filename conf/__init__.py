"""Loads and validates the configuration into immutable settings."""

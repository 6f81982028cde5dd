"""Translates Nova's RequestSpec into a request."""
